"""The microkernels of dense layers: what each multiplies, on which processors, and how fast."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from solvers.cpu.jit.isa import Isa
from solvers.cpu.jit.values import Vec
from solvers.cpu.micro import amx, multiply
from solvers.cpu.micro.product import Microkernel
from solvers.cpu.micro.words import BF16_PAIRS, FP32, INT8_QUADS, INT16_PAIRS, UINT8_QUADS, WordFormat

Dot = Callable[[Vec, Vec, Vec], Vec]


def _multiply_add(total: Vec, a: Vec, b: Vec) -> Vec:
    return total + a * b


def _pair_products(total: Vec, a: Vec, b: Vec) -> Vec:
    k, lanes = a.k, a.lanes
    first, second = (pairs.convert("bitcast", "i16", 2 * lanes) for pairs in (a, b))
    if k.isa.is_x86 and lanes <= k.isa.native_lanes:
        name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
        both = Vec(k, a.type, k.intrinsic(f"x86.{name}", a.type, first, second))
    else:
        products = first.convert("sext", "i32") * second.convert("sext", "i32")
        both = products.shuffle(range(0, 2 * lanes, 2)) + products.shuffle(range(1, 2 * lanes, 2))
    # LLVM may reorder integer sums, and would then run out of registers.
    return (total + both).opaque()


def _instruction(name: str, element: str = "i32", fold: int = 1) -> Dot:
    """An intrinsic that takes the sums, then B and A as vectors of `element`."""

    def dot(total: Vec, a: Vec, b: Vec) -> Vec:
        operands = (words.convert("bitcast", element, fold * words.lanes) for words in (b, a))
        return Vec(total.k, total.type, total.k.intrinsic(name, total.type, total, *operands))

    return dot


def _in_registers(
    name: str, dtype: str, a: WordFormat, dot: Dot, isa: str = "", *features: str, **others: Any
) -> Microkernel:
    fields: dict[str, Any] = {
        "b": a,
        "accumulator": "int32" if dtype == "int8" else "fp32",
        "isa": isa,
        "features": features,
    }
    return Microkernel(
        name=name,
        dtype=dtype,
        a=a,
        dot=dot,
        emit=multiply.multiply,
        tile_for=multiply.tile_for,
        **fields | others,
    )


def _in_tiles(name: str, dtype: str, words: WordFormat, accumulator: str, *features: str) -> Microkernel:
    return Microkernel(
        name=name,
        dtype=dtype,
        a=words,
        b=words,
        accumulator=accumulator,
        emit=amx.multiply,
        tile_for=amx.tile_for,
        speed=5.0,
        depth_step=amx.SIDE,
        isa="avx512",
        features=("amx-tile", *features),
        has_run_on_hardware=False,
    )


# A config that names no microkernel means one of these two, which run everywhere.
FMA = _in_registers("fma", "fp32", FP32, _multiply_add)
PAIRS = _in_registers("int16_pairs", "int8", INT16_PAIRS, _pair_products, speed=0.6)

_AVX512_VNNI, _AVX_VNNI = ("avx512", "avx512vnni"), ("avx2", "avxvnni")
_UNTRIED: dict[str, Any] = {"has_run_on_hardware": False}
_AVX512_BF16 = _instruction("x86.avx512bf16.dpbf16ps.512", "bfloat", 2)
_NEON_DOT = _instruction("aarch64.neon.sdot.v4i32.v16i8", "i8", 4)
_NEON_BF16 = _instruction("aarch64.neon.bfdot.v4f32.v8bf16", "bfloat", 2)
EXTENDED = (
    _in_tiles("amx_bf16", "bf16", BF16_PAIRS, "fp32", "amx-bf16", "avx512bf16"),
    _in_tiles("amx_int8", "int8", INT8_QUADS, "int32", "amx-int8"),
    _in_registers("avx512_bf16", "bf16", BF16_PAIRS, _AVX512_BF16, "avx512", "avx512bf16", **_UNTRIED),
    # VNNI multiplies unsigned bytes by signed ones.
    _in_registers(
        "avx512_vnni",
        "int8",
        INT8_QUADS,
        _instruction("x86.avx512.vpdpbusd.512"),
        *_AVX512_VNNI,
        b=UINT8_QUADS,
    ),
    _in_registers(
        "avx512_vnni_pairs", "int8", INT16_PAIRS, _instruction("x86.avx512.vpdpwssd.512"), *_AVX512_VNNI
    ),
    _in_registers(
        "avx_vnni",
        "int8",
        INT8_QUADS,
        _instruction("x86.avx512.vpdpbusd.256"),
        *_AVX_VNNI,
        b=UINT8_QUADS,
        **_UNTRIED,
    ),
    _in_registers(
        "avx_vnni_pairs", "int8", INT16_PAIRS, _instruction("x86.avx512.vpdpwssd.256"), *_AVX_VNNI, **_UNTRIED
    ),
    _in_registers("neon_dot", "int8", INT8_QUADS, _NEON_DOT, "neon", "dotprod", **_UNTRIED),
    _in_registers("neon_bf16", "bf16", BF16_PAIRS, _NEON_BF16, "neon", "bf16", **_UNTRIED),
)


def plain(dtype: str) -> Microkernel:
    return PAIRS if dtype == "int8" else FMA


def extended(isa: Isa, dtype: str) -> list[Microkernel]:
    """The entries that some processor of this instruction set has for a type."""
    return [
        each
        for each in EXTENDED
        if (each.isa, each.dtype) == (isa.name, dtype) and isa.lanes == isa.native_lanes
    ]

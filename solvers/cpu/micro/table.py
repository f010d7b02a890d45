"""The microkernels of dense layers: what each multiplies, on which processors, and how fast."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from solvers.cpu.jit.extensions import host_has, host_is_amd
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


def _in_registers(name: str, dtype: str, words: WordFormat, dot: Dot, **others: Any) -> Microkernel:
    fields: dict[str, Any] = {
        "a": words,
        "b": words,
        "emit": multiply.multiply,
        "tile_for": multiply.tile_for,
    }
    return Microkernel(name=name, dtype=dtype, dot=dot, **fields | others)


def _vnni(name: str, bits: int, isa: str, feature: str) -> tuple[Microkernel, Microkernel]:
    """On bytes, which it takes unsigned on one side, and on the int16 of Winograd's transforms."""
    on_bytes, on_pairs = (_instruction(f"x86.avx512.{each}.{bits}") for each in ("vpdpbusd", "vpdpwssd"))
    return (
        _in_registers(name, "int8", INT8_QUADS, on_bytes, b=UINT8_QUADS, isa=isa, features=(feature,)),
        _in_registers(f"{name}_pairs", "int8", INT16_PAIRS, on_pairs, isa=isa, features=(feature,)),
    )


def _amx(name: str, dtype: str, words: WordFormat, *features: str) -> Microkernel:
    return Microkernel(
        name=name,
        dtype=dtype,
        a=words,
        b=words,
        emit=amx.multiply,
        tile_for=amx.tile_for,
        speed=5.0,
        depth_step=amx.SIDE,
        isa="avx512",
        features=("amx-tile", *features),
    )


def _neon(name: str, dtype: str, words: WordFormat, dot: Dot, feature: str) -> Microkernel:
    """Arm's cores take as long for a product of bytes as for a multiply-add. For bf16 they differ widely."""
    is_known = dtype == "int8"
    return _in_registers(name, dtype, words, dot, isa="neon", features=(feature,), has_known_speed=is_known)


# A config that names no microkernel means one of these two, which run everywhere.
FMA = _in_registers("fma", "fp32", FP32, _multiply_add)
PAIRS = _in_registers("int16_pairs", "int8", INT16_PAIRS, _pair_products, speed=0.6)

# Intel's cores take over three times as long for it as for a multiply-add, so fp32 is quicker there.
_AVX512_BF16 = _in_registers(
    "avx512_bf16",
    "bf16",
    BF16_PAIRS,
    _instruction("x86.avx512bf16.dpbf16ps.512", "bfloat", 2),
    speed=0.29,
    isa="avx512",
    features=("avx512bf16",),
)
_ON_AMD = {_AVX512_BF16: attrs.evolve(_AVX512_BF16, speed=1.0)}

EXTENDED = (
    _amx("amx_bf16", "bf16", BF16_PAIRS, "amx-bf16", "avx512bf16"),
    _amx("amx_int8", "int8", INT8_QUADS, "amx-int8"),
    _AVX512_BF16,
    *_vnni("avx512_vnni", 512, "avx512", "avx512vnni"),
    *_vnni("avx_vnni", 256, "avx2", "avxvnni"),
    _neon("neon_dot", "int8", INT8_QUADS, _instruction("aarch64.neon.sdot.v4i32.v16i8", "i8", 4), "dotprod"),
    _neon(
        "neon_bf16", "bf16", BF16_PAIRS, _instruction("aarch64.neon.bfdot.v4f32.v8bf16", "bfloat", 2), "bf16"
    ),
)


def plain(dtype: str) -> Microkernel:
    return PAIRS if dtype == "int8" else FMA


def extended(isa: Isa, dtype: str, unwanted: tuple[str, ...]) -> list[Microkernel]:
    """The entries that the host adds for a type, but for those whose names begin with one of `unwanted`."""
    return [
        _ON_AMD.get(each, each) if host_is_amd() else each
        for each in EXTENDED
        if (each.isa, each.dtype, isa.lanes) == (isa.name, dtype, isa.native_lanes)
        and not each.name.startswith(unwanted)
        and all(map(host_has, each.features))
    ]

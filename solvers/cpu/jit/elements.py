"""Types in memory, and their conversion to and from the fp32 or int32 that kernels compute in."""

from __future__ import annotations

from solvers.cpu.jit.values import Vec

ITEMSIZE = {"fp64": 8, "fp32": 4, "fp16": 2, "bf16": 2, "int8": 1, "int32": 4, "word": 8}
STORED_AS = {
    "fp64": "double",
    "fp32": "float",
    "fp16": "i16",
    "bf16": "i16",
    "int8": "i8",
    "int32": "i32",
    "word": "i64",
}


def accumulator_of(dtype: str) -> str:
    return "int32" if dtype.startswith("int") else "fp32"


def widen(stored: Vec, dtype: str) -> Vec:
    if dtype == "int8":
        return stored.convert("sext", "i32")
    if dtype == "bf16":
        return stored.convert("zext", "i32").binary("shl", 16).convert("bitcast", "float")
    if dtype != "fp16":
        return stored
    if stored.k.isa.converts_fp16:
        return stored.convert("bitcast", "half").convert("fpext", "float")
    return _fp16_to_fp32(stored.convert("zext", "i32"))


def to_float(widened: Vec) -> Vec:
    return widened if widened.is_float else widened.convert("sitofp", "float")


def narrow(value: Vec, dtype: str) -> Vec:
    """Round to the nearest number of `dtype`, ties to even."""
    if dtype == "bf16" and "avx512bf16" in value.k.features and value.lanes in (16, 32):
        return _rounded_natively(value)
    if dtype == "int32" and value.is_float:
        return value.convert("fptosi", "i32")
    if dtype == "bf16":
        return _fp32_to_bf16(value).convert("trunc", "i16")
    if dtype != "fp16":
        return value
    if value.k.isa.converts_fp16:
        return value.convert("fptrunc", "half").convert("bitcast", "i16")
    return _fp32_to_fp16(value).convert("trunc", "i16")


def _rounded_natively(value: Vec) -> Vec:
    """Like the products of a kernel that has this feature, it flushes subnormal numbers."""
    name, halves = "cvtneps2bf16", [value]
    if value.lanes == 32:
        name, halves = "cvtne2ps2bf16", [value.shuffle(range(16, 32)), value.shuffle(range(16))]
    type = f"<{value.lanes} x bfloat>"
    return Vec(value.k, type, value.k.intrinsic(f"x86.avx512bf16.{name}.512", type, *halves)).convert(
        "bitcast", "i16"
    )


def _round_off(bits: Vec, dropped: int) -> Vec:
    odd = bits.binary("lshr", dropped).binary("and", 1)
    return (bits + odd + ((1 << (dropped - 1)) - 1)).binary("lshr", dropped)


def _fp32_to_bf16(value: Vec) -> Vec:
    # Rounding would carry a NaN's payload into its sign, and leave a zero.
    tidy = value.k.select(value.compare("uno", value), value.constant(float("nan")), value)
    return _round_off(tidy.convert("bitcast", "i32"), 16)


def _fp16_to_fp32(bits: Vec) -> Vec:
    magnitude = bits.binary("and", 0x7FFF).binary("shl", 13)
    finite = (magnitude.convert("bitcast", "float") * 2.0**112).convert("bitcast", "i32")
    unsigned = bits.k.select(magnitude < 0x7C00 << 13, finite, magnitude.binary("or", 0xFF << 23))
    sign = bits.binary("and", 0x8000).binary("shl", 16)
    return unsigned.binary("or", sign).convert("bitcast", "float")


def _fp32_to_fp16(value: Vec) -> Vec:
    k, magnitude = value.k, value.intrinsic("fabs")
    normal = _round_off(magnitude.convert("bitcast", "i32") - (112 << 23), 13)
    # Adding 0.5 leaves a subnormal's bits, correctly rounded, at the bottom of the mantissa.
    subnormal = (magnitude + 0.5).convert("bitcast", "i32") - (126 << 23)
    bits = k.select(magnitude < 2.0**-14, subnormal, normal)
    bits = k.select(magnitude < 65536.0, bits, bits.constant(0x7C00))
    bits = k.select(value.compare("uno", value), bits.constant(0x7E00), bits)
    sign = value.convert("bitcast", "i32").binary("lshr", 16).binary("and", 0x8000)
    return bits.binary("or", sign)

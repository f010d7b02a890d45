"""MIOpenDriver's words for types, directions and fusions, and a problem printed in them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from miopen_py.contracts.problem import Problem
from miopen_py.errors import BadProblem
from miopen_py.problems.conv import keys
from miopen_py.problems.conv.fusion import ACTIVATIONS, Fusion
from miopen_py.problems.conv.miopen_only import MiopenOnlyProblem
from miopen_py.problems.conv.problem import DIRECTIONS, ConvProblem

# Base word -> the types of x, w and y.
CONVOLUTIONS: dict[str, keys.Trio] = {
    "conv": keys.types_of("fp32"),
    "convfp16": keys.types_of("fp16"),
    "convbfp16": keys.types_of("bf16"),
    "convint8": keys.types_of("int8"),
    "convfp8": ("FP8", "FP8", "FP8"),
    "convbfp8": ("BF8", "BF8", "BF8"),
}
FUSED_TYPES = {"": "fp32", "fp16": "fp16", "bfp16": "bf16"}
# Fusion mode -> whether it has a bias and an activation. The other modes have a batch norm.
FUSION_MODES = {4: (True, True), 5: (False, True), 6: (True, False)}
ACTIVATION_MODES = list(ACTIVATIONS)[:10]
DIRECTION_BITS = dict(zip(DIRECTIONS, (1, 2, 4), strict=True))

# Depth has long flags, since its short ones are special to shells.
_AXES = {
    "size": ("--in_d", "-H", "-W"),
    "filter": ("--fil_d", "-y", "-x"),
    "pad": ("--pad_d", "-p", "-q"),
    "stride": ("--conv_stride_d", "-u", "-v"),
    "dilation": ("--dilation_d", "-l", "-j"),
    "output_pad": ("--trans_output_pad_d", "-Y", "-X"),
}
_BASE_WORDS = {types[0]: word for word, types in CONVOLUTIONS.items()}


def driver_command(problem: ConvProblem) -> str:
    """The command that runs this problem, or the nearest one where the driver has no flag for something.

    No word of it needs quoting in a shell.
    """
    if not isinstance(problem, ConvProblem):
        raise BadProblem(f"MIOpenDriver runs a ConvProblem, not {type(problem).__name__}")
    if problem.needs:
        raise BadProblem(f"MIOpenDriver pads both ends of an axis alike, so it cannot run {problem.label()}")
    fusion = problem.fusion
    words = _fused(problem, fusion) if fusion and _driver_fuses(problem, fusion) else _convolution(problem)
    return " ".join(map(str, ["MIOpenDriver", *words]))


def command_if_any(problem: Problem) -> str | None:
    """The driver runs convolutions alone, and only those that are padded alike at both ends."""
    return driver_command(problem) if isinstance(problem, ConvProblem) and not problem.needs else None


def _shape(problem: ConvProblem) -> Iterator[Any]:
    yield from ("-n", problem.n, "-c", problem.c)
    for field, flags in _AXES.items():
        sides = getattr(problem, field)
        if len(sides) == 1:
            sides = (0 if "pad" in field else 1, *sides)
        if field != "output_pad" or any(sides):
            yield from (word for pair in zip(flags[-len(sides) :], sides, strict=True) for word in pair)
        if field == "size":
            # In a log, this one's -k would be per group. MIOpen never logs the long flag.
            yield from ("--out_channels" if problem.transposed and problem.groups > 1 else "-k", problem.k)


def _convolution(problem: ConvProblem) -> Iterator[Any]:
    rank = max(problem.rank, 2)
    if isinstance(problem, MiopenOnlyProblem):
        layouts, casts = problem.key_fields.layouts, problem.key_fields.casts
        is_tf32 = problem.key_fields.arithmetic == "TF32"
    else:
        layouts, casts, is_tf32 = keys.layouts_of(problem.layout, rank), ("", "", ""), False
    yield _BASE_WORDS.get(problem.dtype.upper(), "conv")
    yield from _shape(problem)
    if rank == 3:
        yield from ("--spatial_dim", 3)
    for tensor, layout in zip(("in", "fil", "out"), layouts, strict=True):
        if layout != keys.LAYOUTS[rank][0]:
            yield from (f"--{tensor}_layout", layout.removesuffix("c"))
    if layouts[0].endswith("c"):
        yield from ("-Z", 1, "-L", 4)
    for tensor, cast in zip(("in", "wei", "out"), casts, strict=True):
        if cast:
            yield from (f"--{tensor}_cast_type", cast.lower())
    if is_tf32:
        yield from ("--math_type", 0)
    yield from ("-m", "trans" if problem.transposed else "conv", "-g", problem.groups)
    yield from ("-F", DIRECTION_BITS[problem.direction], "-t", 1)


def _driver_fuses(problem: ConvProblem, fusion: Fusion) -> bool:
    plain_2d = problem.rank < 3 and not (problem.channels_last or problem.transposed)
    return plain_2d and not fusion.residual and fusion.activation in (None, *ACTIVATION_MODES)


def _fused(problem: ConvProblem, fusion: Fusion) -> Iterator[Any]:
    activates = fusion.activation is not None or not fusion.bias
    modes = {steps: mode for mode, steps in FUSION_MODES.items()}
    suffixes = {dtype: suffix for suffix, dtype in FUSED_TYPES.items()}
    yield from ("CBAInfer" + suffixes[problem.dtype], "-F", modes[fusion.bias, activates])
    yield from (*_shape(problem), "-g", problem.groups)
    if activates:
        yield from ("-m", ACTIVATION_MODES.index(fusion.activation or "pasthru"))
    for name, value in fusion._arguments().items():
        if name in ("alpha", "beta", "gamma"):
            yield from (f"--{name}", value)

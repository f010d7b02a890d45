"""MIOpen's find-db key, and our `+` suffixes to it.

    Cin-[Din-]Hin-Win-FILTER-Cout-[Dout-]Hout-Wout-N-PAD-STRIDE-DILATION-0-LAYOUT-TYPE-DIRECTION[_gGROUPS]

"In" is x in a forward key and y in the others.
"""

from __future__ import annotations

import re
import reprlib
from typing import TYPE_CHECKING, Any

import attrs

from miopen_py.conv.fusion import ACTIVATIONS, Fusion
from miopen_py.errors import BadProblem

if TYPE_CHECKING:
    from miopen_py.conv.problem import ConvProblem

CONSTANT = "+constant"
LONGEST_KEY = 400
EXAMPLE = "64-56-56-3x3-64-56-56-8-1x1-1x1-1x1-0-NCHW-FP32-F"

_TYPES = {"fp32": "FP32", "fp16": "FP16", "bf16": "BF16", "int8": "INT8INT8INT32"}
_DIRECTIONS = {"fwd": "F", "bwd": "B", "wrw": "W"}
_LAYOUTS = {
    (2, "NCHW"): "NCHW",
    (2, "NHWC"): "NHWC-NHWC-NHWC",
    (3, "NCHW"): "NCDHW",
    (3, "NHWC"): "NDHWC-NDHWC-NDHWC",
}
_KEY = re.compile(
    r"(?P<input>\d+(?:-\d+){2,3})-(?P<filter>\d+(?:x\d+){1,2})-(?P<output>\d+(?:-\d+){2,3})-(?P<n>\d+)"
    r"-(?P<pad>\d+(?:x\d+){1,2})-(?P<stride>\d+(?:x\d+){1,2})-(?P<dilation>\d+(?:x\d+){1,2})-(?P<bias>\d+)"
    r"-(?P<layout>[a-z]+(?:-[a-z]+-[a-z]+)?)-(?P<type>[a-z0-9]+)-(?P<direction>[a-z])"
    r"(?:_g(?P<groups>\d+))?(?P<casts>(?:_[a-z0-9]+)*)(?P<suffix>(?:\+[a-z]+)*)",
    re.IGNORECASE | re.ASCII,
)


def miopen_key(problem: ConvProblem) -> str:
    """The key of an ordinary 2D or 3D problem."""
    sides = [(problem.c, *problem.size), (problem.k, *problem.out_size)]
    source, result = sides if problem.direction == "fwd" else reversed(sides)
    # MIOpen names the first layout that fits the strides, and single elements fit NCHW.
    single = problem.rank == 2 and max(*source, *result, *problem.filter) == 1
    words = [
        *source,
        _crossed(problem.filter),
        *result,
        problem.n,
        _crossed(problem.pad),
        _crossed(problem.stride),
        _crossed(problem.dilation),
        0,
        _LAYOUTS[problem.rank, "NCHW" if single else problem.layout],
        _TYPES[problem.dtype],
        _DIRECTIONS[problem.direction] + (f"_g{problem.groups}" if problem.groups > 1 else ""),
    ]
    return "-".join(map(str, words))


def suffix(fusion: Fusion | None, constant_weights: bool) -> str:
    fused = "" if fusion is None else "".join(f"+{step}" for step in fusion.steps or ("pasthru",))
    return fused + CONSTANT * constant_weights


def _crossed(values: tuple[int, ...]) -> str:
    return "x".join(map(str, values))


@attrs.frozen
class ParsedKey:
    fields: dict[str, Any]  # arguments of ConvProblem
    out_size: tuple[int, ...]
    fusion: dict[str, Any] | None  # arguments of ConvProblem.fuse


def parse(key: str) -> ParsedKey:
    """Read a key in any case. Raises `BadProblem` for one that `ConvProblem` cannot express."""
    match = _KEY.fullmatch(key.strip()) if isinstance(key, str) and len(key) <= LONGEST_KEY else None
    if match is None:
        raise BadProblem(f"{reprlib.repr(key)} is not a find-db key such as {EXAMPLE}")
    numbers = {
        name: tuple(map(int, re.split("[-xX]", match[name])))
        for name in ("input", "output", "filter", "pad", "stride", "dilation")
    }
    source, result = numbers.pop("input"), numbers.pop("output")
    rank = len(numbers["filter"])
    if not len(source) == len(result) == rank + 1:
        raise BadProblem(f"the key's filter has {rank} sides, but its input or output size does not")
    if int(match["bias"]):
        raise BadProblem("the key's bias field must be 0")
    if match["casts"]:
        raise BadProblem(f"the key's dtype suffix {match['casts']} is not supported")
    direction = _meaning("direction", match["direction"], _DIRECTIONS)
    (c, *size), (k, *out_size) = (source, result) if direction == "fwd" else (result, source)
    steps = match["suffix"].lower()
    fields = {
        "n": int(match["n"]),
        "c": c,
        "k": k,
        "size": size,
        **numbers,
        "groups": int(match["groups"] or 1),
        "dtype": _meaning("dtype", match["type"], _TYPES),
        "layout": _meaning(
            "layout", match["layout"], {name: word for (axes, name), word in _LAYOUTS.items() if axes == rank}
        ),
        "direction": direction,
        "constant_weights": steps.endswith(CONSTANT),
    }
    return ParsedKey(fields, tuple(out_size), _fusion(steps.removesuffix(CONSTANT).split("+")[1:]))


def _meaning(field: str, word: str, spellings: dict[str, str]) -> str:
    for meaning, spelling in spellings.items():
        if word.upper() == spelling:
            return meaning
    raise BadProblem(f"the key's {field} must be one of {', '.join(spellings.values())}, not {word}")


def _fusion(steps: list[str]) -> dict[str, Any] | None:
    if not steps:
        return None
    activations = [step for step in steps if step not in ("bias", "residual")]
    if len(activations) > 1 or not ACTIVATIONS.keys() >= set(activations):
        raise BadProblem(f"the key's suffix +{'+'.join(activations)} is not one activation")
    activation = activations[0] if activations else None
    # Parameters are no part of a key, so those with no default get a neutral value.
    parameters = {
        name: 1.0 for name, default in ACTIVATIONS.get(activation or "", {}).items() if default is None
    }
    return {"bias": "bias" in steps, "residual": "residual" in steps, "activation": activation, **parameters}

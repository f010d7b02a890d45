"""MIOpen's find-db key, and our `+` suffixes to it.

    Cin-[Din-]Hin-Win-FILTER-Cout-[Dout-]Hout-Wout-N-PAD-STRIDE-DILATION-BIAS-LAYOUT-TYPE-DIRECTION[_SUFFIXES]

"In" is x in a forward key and y in the others. Our suffixes are `+end0xm1` for a `pad_end` of (0, -1), the
steps of a fusion, and `+constant`, in that order.
"""

from __future__ import annotations

import re
import reprlib
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from miopen_py.contracts import fields
from miopen_py.errors import BadProblem
from miopen_py.problems.conv.fusion import ACTIVATIONS, Fusion

if TYPE_CHECKING:
    from miopen_py.problems.conv.problem import ConvProblem

CONSTANT = "+constant"
LONGEST_KEY = 400
EXAMPLE = "64-56-56-3x3-64-56-56-8-1x1-1x1-1x1-0-NCHW-FP32-F"

_TYPE_SIZES = {
    "FP32": 4,
    "FP16": 2,
    "BF16": 2,
    "INT8": 1,
    "INT32": 4,
    "INT64": 8,
    "FP64": 8,
    "FP8": 1,
    "BF8": 1,
}
# By the number of spatial axes: the default, channels last, then the others.
LAYOUTS = {2: ("NCHW", "NHWC", "CHWN", "NCHWc", "CHWNc"), 3: ("NCDHW", "NDHWC")}
DIRECTION_LETTERS = {"fwd": "F", "bwd": "B", "wrw": "W"}

Trio = tuple[str, str, str]  # one word each for x, w and y

_DTYPES: dict[str, Trio] = {
    "fp32": ("FP32", "FP32", "FP32"),
    "fp16": ("FP16", "FP16", "FP16"),
    "bf16": ("BF16", "BF16", "BF16"),
    "int8": ("INT8", "INT8", "INT32"),
}
_TYPE = "|".join(_TYPE_SIZES)
# Patterns stay text until they are used: compiling them would show in the package's import time.
_KEY = (
    r"(?ai)(?P<input>\d+(?:-\d+){2,3})-(?P<filter>\d+(?:x\d+){1,2})-(?P<output>\d+(?:-\d+){2,3})-(?P<n>\d+)"
    r"-(?P<pad>\d+(?:x\d+){1,2})-(?P<stride>\d+(?:x\d+){1,2})-(?P<dilation>\d+(?:x\d+){1,2})-(?P<bias>\d+)"
    r"-(?P<layout>[a-z]+(?:-[a-z]+-[a-z]+)?)-(?P<type>[a-z0-9]+)-(?P<direction>[a-z])"
    r"(?:_g(?P<groups>\d+))?(?P<casts>(?:_[a-z0-9]+)*)"
    r"(?:\+end(?P<pad_end>m?\d+(?:xm?\d+){1,2}))?(?P<suffix>(?:\+[a-z]+)*)"
)
_TYPES = f"({_TYPE})(?:({_TYPE})({_TYPE}))?"
_CASTS = f"(?:_CI({_TYPE}))?(?:_CW({_TYPE}))?(?:_CO({_TYPE}))?(?:_CX(TF32))?"


class KeyFields(NamedTuple):
    """All that a key of MIOpen says, in forward terms. `str()` gives the key."""

    n: int
    c: int
    k: int
    size: tuple[int, ...]
    out_size: tuple[int, ...]
    filter: tuple[int, ...]
    pad: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    direction: str
    layouts: Trio
    types: Trio
    casts: Trio = ("", "", "")
    arithmetic: str = ""  # "TF32" in newer releases
    bias: int = 0

    @classmethod
    def of(cls, problem: ConvProblem) -> KeyFields:
        """Of a canonical problem."""
        if (own := getattr(problem, "key_fields", None)) is not None:
            return own
        p = problem
        # MIOpen names the first layout that fits the strides, and single elements fit NCHW.
        single = p.c == 1 and p.rank == 2 and max(p.k, *p.size, *p.out_size, *p.filter) == 1
        shape = (p.n, p.c, p.k, p.size, p.out_size, p.filter, p.pad, p.stride, p.dilation, p.groups)
        return cls(*shape, p.direction, layouts_of("NCHW" if single else p.layout, p.rank), _DTYPES[p.dtype])

    def __str__(self) -> str:
        source, result = (self.c, *self.size), (self.k, *self.out_size)
        if self.direction != "fwd":
            source, result = result, source
        sides = "%d-%d-%d" if len(source) == 3 else "%d-%d-%d-%d"
        return f"{sides % source}-{_crossed(self.filter)}-{sides % result}-{self.n}-{_ending(*self[6:])}"

    @property
    def item_sizes(self) -> list[int]:
        """Bytes per element of x, w and y."""
        return [_TYPE_SIZES[word] for word in self.types]

    def _checked(self) -> KeyFields:
        """Raises `BadProblem` for numbers that no convolution of MIOpen has."""
        rank = len(self.filter)
        for name in ("n", "c", "k", "groups", "bias"):
            fields.integer(name, getattr(self, name), 0 if name in ("n", "bias") else 1)
        for name in ("size", "out_size", "filter", "pad", "stride", "dilation"):
            fields.axes(name, getattr(self, name), rank, 0 if name == "pad" else 1)
        if self.c % self.groups or self.k % self.groups:
            raise BadProblem(f"groups ({self.groups}) must divide both c ({self.c}) and k ({self.k})")
        fields.check_elements("x", (self.n, self.c, *self.size))
        fields.check_elements("w", (self.k, self.c // self.groups, *self.filter))
        fields.check_elements("y", (self.n, self.k, *self.out_size))
        return self

    def _arguments(self) -> dict[str, Any]:
        """The arguments of the nearest `ConvProblem`: it has the type and layout of x throughout."""
        shape = ("n", "c", "k", "size", "filter", "pad", "stride", "dilation", "groups", "direction")
        layout = {"NCDHW": "NCHW", "NDHWC": "NHWC"}.get(self.layouts[0], self.layouts[0])
        return {
            **{name: getattr(self, name) for name in shape},
            "dtype": self.types[0].lower(),
            "layout": layout,
        }


def types_of(dtype: str) -> Trio:
    return _DTYPES[dtype]


def layouts_of(layout: str, rank: int) -> Trio:
    """From `ConvProblem.layout`."""
    word = LAYOUTS[rank][layout == "NHWC"]
    return word, word, word


def layout_word(text: str, rank: int) -> str:
    """MIOpen's spelling of a layout given in any case."""
    return fields.choice(f"a {rank}D layout", text, LAYOUTS[rank])


def miopen_key(problem: ConvProblem) -> str:
    """The key of an ordinary 2D or 3D problem."""
    return str(KeyFields.of(problem))


def pad_end_suffix(pad_end: tuple[int, ...] | None) -> str:
    # A minus sign would read as the key's separator.
    return "" if pad_end is None else "+end" + _crossed(pad_end).replace("-", "m")


def suffix(fusion: Fusion | None, constant_weights: bool) -> str:
    fused = "" if fusion is None else "".join(f"+{step}" for step in fusion.steps or ("pasthru",))
    return fused + CONSTANT * constant_weights


@lru_cache(maxsize=1024)
def _crossed(values: tuple[int, ...]) -> str:
    return "x".join(map(str, values))


@lru_cache(maxsize=1024)
def _ending(
    pad: tuple[int, ...],
    stride: tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int,
    direction: str,
    layouts: Trio,
    types: Trio,
    casts: Trio,
    arithmetic: str,
    bias: int,
) -> str:
    """What follows the sizes in a key, which few layers differ in."""
    order = slice(None, None, 1 if direction == "fwd" else -1)
    words = [
        *map(_crossed, (pad, stride, dilation)),
        str(bias),
        *(layouts[:1] if set(layouts) == {LAYOUTS[len(pad)][0]} else layouts[order]),
        types[0] if len(set(types)) == 1 else "".join(types[order]),
        DIRECTION_LETTERS[direction] + (f"_g{groups}" if groups > 1 else ""),
    ]
    roles = zip("iwox", (*casts[order], arithmetic), strict=True)
    return "-".join(words) + "".join(f"_c{role}{cast}" for role, cast in roles if cast)


@attrs.frozen
class ParsedKey:
    fields: KeyFields
    fusion: dict[str, Any] | None  # arguments of ConvProblem.fuse
    constant_weights: bool
    pad_end: tuple[int, ...] | None


def parse(key: str) -> ParsedKey:
    match = _match(key)
    steps = match["suffix"].lower()
    fusion = _fusion(steps.removesuffix(CONSTANT).split("+")[1:])
    ends = match["pad_end"]
    pad_end = tuple(map(int, ends.lower().replace("m", "-").split("x"))) if ends else None
    return ParsedKey(_fields(match), fusion, steps.endswith(CONSTANT), pad_end)


def _match(key: str) -> re.Match[str]:
    match = re.fullmatch(_KEY, key.strip()) if isinstance(key, str) and len(key) <= LONGEST_KEY else None
    if match is None:
        raise BadProblem(f"{reprlib.repr(key)} is not a find-db key such as {EXAMPLE}")
    return match


def _fields(match: re.Match[str]) -> KeyFields:
    source, result, sides, pad, stride, dilation = (
        tuple(map(int, match[name].lower().replace("x", "-").split("-")))
        for name in ("input", "output", "filter", "pad", "stride", "dilation")
    )
    rank = len(sides)
    if not len(source) == len(result) == rank + 1:
        raise BadProblem(f"the key's filter has {rank} sides, but its input or output size does not")
    if rank == 3 and match["layout"].upper() == "NCHW":
        raise BadProblem("a 3D key labelled NCHW is obsolete: MIOpen never looks it up")
    directions = {letter: name for name, letter in DIRECTION_LETTERS.items()}
    direction = directions[fields.choice("the key's direction", match["direction"], directions)]
    if not (types := re.fullmatch(_TYPES, match["type"].upper())):
        raise BadProblem(
            f"the key's dtype must be one or three of {', '.join(_TYPE_SIZES)}, not {match['type']}"
        )
    if not (casts := re.fullmatch(_CASTS, match["casts"].upper())):
        raise BadProblem(f"the key's suffix {match['casts']} is not _g, _ci, _cw and _co, in that order")

    def forward(words: Any) -> Any:
        return tuple(words) if direction == "fwd" else tuple(words)[::-1]

    x, y = forward([source, result])
    layouts = [layout_word(word, rank) for word in match["layout"].split("-")]
    return KeyFields(
        n=int(match["n"]),
        c=x[0],
        k=y[0],
        size=x[1:],
        out_size=y[1:],
        filter=sides,
        pad=pad,
        stride=stride,
        dilation=dilation,
        groups=int(match["groups"] or 1),
        direction=direction,
        layouts=forward(layouts * (3 // len(layouts))),
        types=forward(types.groups(types[1])),
        casts=forward(casts.groups("")[:3]),
        arithmetic=casts[4] or "",
        bias=int(match["bias"]),
    )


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

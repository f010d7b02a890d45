"""What each line of a function may read, from its bytecode."""

from __future__ import annotations

import dis
import itertools
import sys
from collections import defaultdict
from functools import lru_cache
from types import CodeType
from typing import Any

import attrs

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_ATTRIBUTES = (*_LOADS, "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM")
_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")
_BY_NAME = ("getattr", "hasattr", "setattr", "delattr")
_BY_ANY_NAME = (
    "vars",
    "dir",
    "__dict__",
    "attrgetter",
    "methodcaller",
    "format",
    "format_map",
    "__reduce_ex__",
)
_FORWARDING = ("__getattribute__", "__getattr__", "__setattr__")


@attrs.define
class Line:
    names: set[str] = attrs.Factory(set)  # of attributes, of whichever objects
    chains: list[tuple[str, ...]] = attrs.Factory(list)  # a global's name, and the attributes after it
    imports: list[tuple[str, int]] = attrs.Factory(list)  # with their levels
    names_in_variables: bool = False  # a local variable holds the name of an attribute
    any_name: bool = False  # it computes such a name


@lru_cache(maxsize=4096)
def lines_of(code: CodeType) -> dict[int | None, Line]:
    lines: dict[int | None, Line] = defaultdict(Line)
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    for index, step in enumerate(steps):
        line, name = lines[step.positions and step.positions.lineno], step.argval
        if step.opname in _ATTRIBUTES:
            line.names.add(name)
            line.names_in_variables |= name in _FORWARDING
            line.any_name |= name in _BY_ANY_NAME
        elif step.opname in _GLOBALS:
            after = itertools.takewhile(lambda other: other.opname in _LOADS, steps[index + 1 : index + 9])
            line.chains.append((name, *[other.argval for other in after]))
            line.names_in_variables |= name in _BY_NAME
            line.any_name |= name in _BY_ANY_NAME or (
                name in _BY_NAME and _computes_name(steps[index + 1 : index + 12])
            )
        elif step.opname == "IMPORT_NAME":
            line.imports.append((name, steps[index - 2].argval))
        elif step.opname == "LOAD_CONST":
            texts = name if isinstance(name, tuple | frozenset) else (name,)
            line.names.update(text for text in texts if isinstance(text, str) and text.isidentifier())
    return dict(lines)


def _computes_name(steps: list[dis.Instruction]) -> bool:
    """False only for `getattr(a.b, "constant" or variable, ...)`, whose last operand is as plain."""
    operands = 0
    for step in steps:
        if step.opname in ("PRECALL", "CALL"):
            return operands != step.argval
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_CONST", "LOAD_SMALL_INT")):
            operands += max(step.opname.count("LOAD_FAST"), 1)
        elif step.opname == "LOAD_GLOBAL" and operands != 1:
            operands += 1
        elif step.opname != "LOAD_ATTR" or operands == 2:
            return True
    return True


def axis_read(name: str, arguments: tuple[Any, ...], recorder: str) -> int | None:
    """The one axis of `x.size(1)`, `len(x)` or `x.shape[1]`, in the caller of that module; None for all."""
    if name == "__len__" or (name == "size" and arguments):
        return arguments[0] if arguments else 0
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__") == recorder:
        frame = frame.f_back
    return _subscripts(frame.f_code).get(frame.f_lasti) if name == "shape" else None


@lru_cache(maxsize=1024)
def _subscripts(code: CodeType) -> dict[int, int]:
    """The constant index of each `x.shape[index]`, by the offset at which `shape` is read."""
    steps = list(dis.get_instructions(code))
    return {
        attribute.offset: index.argval
        for attribute, index, use in zip(steps, steps[1:], steps[2:], strict=False)
        if (attribute.opname, attribute.argval, use.opname) == ("LOAD_ATTR", "shape", "BINARY_SUBSCR")
        and index.opname == "LOAD_CONST"
        and type(index.argval) is int
    }

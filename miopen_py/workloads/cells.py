"""Turns what people, spreadsheets and pandas write for a value into the value."""

from __future__ import annotations

import json
import re
import reprlib
from typing import Any

from miopen_py.contracts import fields
from miopen_py.errors import BadProblem

NUMBER = re.compile(r"[-+]?(\d[\d.]*(e[-+]?\d+)?|nan|inf|infinity)|n/a", re.IGNORECASE)
FAILED = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NUM!|NULL!|NAME\?)")  # and so no comment

_THOUSANDS = re.compile(r"[1-9]\d{0,2}([, '_]\d{3}){1,3}(\.0{1,2})?")
_DECIMAL_COMMA = re.compile(r"\d+,(\d\d?|\d+[eE]\+?\d+)")
_FLAGS = {"yes": True, "y": True, "no": False, "n": False, 1: True, 0: False}


def tidied(value: Any) -> Any:
    """Spreadsheets write 8 as 8.0, "8" or 8E+00, and pad their words. "1.000" stays text: it is ambiguous."""
    if isinstance(value, list):
        return [tidied(item) for item in value]
    if isinstance(value, str):
        value = value.strip()
        if re.fullmatch(r"[-+]?\d{1,15}(\.(?!\d{3}$)\d{1,20})?(e[-+]?\d\d?)?", value, re.IGNORECASE):
            value = float(value)
        elif value.lower() in ("true", "false"):
            return value.lower() == "true"
    return int(value) if isinstance(value, float) and value.is_integer() else value


def bare(cell: str) -> str:
    """Without Markdown's emphasis, or the marks that make a spreadsheet take it for text."""
    return cell.strip().removeprefix("=").strip("\"'`* \t")


def scalar(text: str) -> Any:
    if text.isdecimal() and len(text) <= 15:
        return int(text)
    if _THOUSANDS.fullmatch(text):
        text = re.sub("[, '_]", "", text)
    return tidied(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)


def count(text: str) -> int:
    if failed := FAILED.search(text):
        raise BadProblem(f"the spreadsheet's {failed[0]} is no count")
    return fields.integer("the count", scalar(text), 1)


def flag(text: str) -> Any:
    return _FLAGS.get(value := tidied(text.lower()), value)


def sides(field: str, text: str) -> Any:
    """One value, or several: 56x56, (56, 56), [56 56] or 56,56. Brackets may nest."""
    if text.startswith(("(", "[")):
        listed = re.sub(r"(?<=[\d\]])\s+(?=[-\d\[])", ",", text.translate(str.maketrans("();", "[],")))
        try:
            return tidied(json.loads(re.sub(r",\s*\]", "]", listed)))
        except (ValueError, RecursionError):
            raise BadProblem(f"{field} is no list of numbers: {reprlib.repr(text)}") from None
    if re.fullmatch(r"[1-9]\d{0,2}[, ]0\d\d|\d+,00?", text) and (not field.count("pad") or text[0] == "0"):
        return scalar(text)  # no side is 0, or starts with it
    if re.fullmatch(r"\d[, ]\d{3}|\d+,00?", text):
        both = re.sub("[, ]", "x", text)
        raise BadProblem(f"{field} {text} may be one number or two; write {scalar(text)} or {both}")
    parts = re.split(r" *[xX*,;] *| +", text, maxsplit=64)
    return tidied(parts) if len(parts) > 1 and all(map(NUMBER.fullmatch, parts)) else tidied(text)

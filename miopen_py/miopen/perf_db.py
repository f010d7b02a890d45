"""MIOpen's perf-db of tuning parameters: SQLite, or lines of `KEY=solver:params;...`."""

from __future__ import annotations

import itertools
import re
import reprlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from finddb import Parameters
from miopen_py.io.reading import Unreadable
from miopen_py.io.skips import Skips
from miopen_py.miopen.find_db import SOLVER
from miopen_py.problems.conv.keys import DIRECTION_LETTERS, KeyFields

KEY = re.compile(r"(?:\d{1,10}x){21}[A-Z]{4,5}c?x(?:[A-Z]+\d+){1,3}x[FBW]\w*", re.ASCII)

# The columns of SQLite's `config` table, in the order of the text key.
_NUMBERS = [
    "spatial_dim",
    "in_channels",
    *(f"{what}_{axis}" for what in ("in", "fil") for axis in "hwd"),
    "out_channels",
    "batchsize",
    *(f"{what}_{axis}" for what in ("pad", "conv_stride", "dilation") for axis in "hwd"),
    "bias",
    "group_count",
]
_WORDS = ["layout", "data_type", "direction"]
_COLUMNS = [*_NUMBERS, *_WORDS]
_VALUE = re.compile(r"[ -:<>-~]+")  # printable, with neither ; nor =


def key_of(key: KeyFields) -> str:
    def depth_last(sides: tuple[int, ...], flat: int) -> tuple[int, ...]:
        return (*sides[-2:], sides[0] if len(sides) == 3 else flat)

    forward = key.direction == "fwd"
    channels, size, out_channels = (key.c, key.size, key.k) if forward else (key.k, key.out_size, key.c)
    types = key.types if forward else key.types[::-1]
    sizes = [len(size), channels, *depth_last(size, 1), *depth_last(key.filter, 1), out_channels, key.n]
    steps = [number for sides in (key.pad, key.stride, key.dilation) for number in depth_last(sides, 0)]
    words = [key.layouts[0 if forward else 2], types[0] if len(set(types)) == 1 else "".join(types)]
    words += filter(None, [DIRECTION_LETTERS[key.direction], key.arithmetic])
    return "x".join(map(str, [*sizes, *steps, key.bias, key.groups, *words]))


def entries(value: str, name: str, number: int, skips: Skips) -> dict[str, str]:
    """The parameters in a line's value, by solver."""
    found: dict[str, str] = {}
    for text in filter(None, value.split(";")):
        solver, _, parameters = text.partition(":")
        if SOLVER.fullmatch(solver) and _VALUE.fullmatch(parameters):
            found.setdefault(solver, parameters)
        else:
            skips.fault("damaged entry", name, number, f"the entry {reprlib.repr(text)} is not solver:params")
    return found


def lines(items: Iterable[Parameters]) -> Iterator[str]:
    """`items` come by key."""
    for key, of_key in itertools.groupby(items, lambda item: item.key):
        yield f"{key}={';'.join(f'{item.solver}:{item.value}' for item in of_key)}\n"


def read_sqlite(path: Path, name: str, skips: Skips) -> Iterator[tuple[str, str, str]]:
    """The key, solver and parameters of each row. A fault's "line" is its row's id."""
    columns = ", ".join(f"config.{column}" for column in _COLUMNS)
    query = (
        f"SELECT perf_db.id, solver, params, {columns} FROM perf_db LEFT JOIN config ON config.id = config"
    )
    try:
        with closing(sqlite3.connect(path)) as database:
            database.text_factory = lambda raw: raw.decode(errors="replace")
            tables = {
                row[0] for row in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            }
            if not tables >= {"config", "perf_db"}:
                raise Unreadable("it is a SQLite file, but no perf-db; `db merge` reads our own databases")
            for number, solver, value, *fields in database.execute(query):
                row = ("x".join(map(str, fields)), solver, value)
                if all(
                    isinstance(t, str) and s.fullmatch(t)
                    for s, t in zip((KEY, SOLVER, _VALUE), row, strict=True)
                ):
                    yield row
                else:
                    skips.fault("damaged row", name, number, "its problem, solver or parameters are unusable")
    except sqlite3.Error as error:
        raise Unreadable(str(error)) from None


def write_sqlite(items: Iterable[Parameters], path: Path) -> int:
    """`items` come by key. Returns the number of keys."""
    declared = [*(f"{c} TEXT NOT NULL" for c in _WORDS), *(f"{c} INT NOT NULL" for c in _NUMBERS)]
    add_config = f"INSERT INTO config ({', '.join(_COLUMNS)}) VALUES ({', '.join('?' * len(_COLUMNS))})"
    try:
        with closing(sqlite3.connect(path)) as database, database:
            database.executescript(f"""
                CREATE TABLE config (id INTEGER PRIMARY KEY ASC, {", ".join(declared)});
                CREATE UNIQUE INDEX idx_config ON config ({", ".join(_WORDS + _NUMBERS)});
                CREATE TABLE perf_db (
                    id INTEGER PRIMARY KEY ASC,
                    solver TEXT NOT NULL, config INTEGER NOT NULL, params TEXT NOT NULL
                );
                CREATE UNIQUE INDEX idx_perf_db ON perf_db (solver, config);
            """)
            for key, of_key in itertools.groupby(items, lambda item: item.key):
                config = database.execute(add_config, key.split("x", len(_COLUMNS) - 1)).lastrowid
                database.executemany(
                    "INSERT INTO perf_db (solver, config, params) VALUES (?, ?, ?)",
                    [(item.solver, config, item.value) for item in of_key],
                )
            return database.execute("SELECT count(*) FROM config").fetchone()[0]
    except sqlite3.Error as error:
        raise OSError(None, str(error)) from None

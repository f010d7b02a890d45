"""Converts what is stored to rows and back. Damaged rows raise `DamagedRow`."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NoReturn

import attrs
import sqlalchemy as sa

from finddb import schema
from finddb.model import DamagedRow, Entry, Hardware, Model, Outcome, Parameters, Record, Trial, config_text

_HARDWARE_COLUMNS = [schema.targets.c[field.name] for field in attrs.fields(Hardware)]
_NONE = type(None)
# SQLite keeps a value of any type in any column.
_DAMAGE = (TypeError, ValueError, RecursionError, OverflowError)
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


_decode = json.JSONDecoder(parse_constant=_refuse_constant).decode


@attrs.frozen
class Kind:
    """How one type of item is stored. `read` takes a row of `select()`."""

    table: sa.Table
    to_row: Callable[[Any, int], dict[str, Any]]
    read: Callable[[Sequence[Any]], Any]

    def select(self) -> sa.Select[Any]:
        own = [column for column in self.table.c if column.name != "target_id"]
        return sa.select(*_HARDWARE_COLUMNS, *own).select_from(self.table.join(schema.targets))


def _record_row(record: Record, target_id: int) -> dict[str, Any]:
    entries = [[e.solver, e.config, e.time_ms, e.workspace, e.stamp, e.algorithm] for e in record.entries]
    return {
        "key": record.key,
        "target_id": target_id,
        "entries": _encode(entries),
        "skipped": _encode(record.skipped) if record.skipped else "{}",
        "complete": record.complete,
        "basis": record.basis,
        "origin": record.origin,
        "published_at": record.published_at,
    }


def _trial_row(trial: Trial, target_id: int) -> dict[str, Any]:
    return {
        "key": trial.key,
        "target_id": target_id,
        "solver": trial.solver,
        "config": config_text(trial.config),
        "outcome": trial.outcome.value,
        "time_ms": trial.time_ms,
        "workspace": trial.workspace,
        "versions": _encode(trial.versions),
        # PostgreSQL refuses NUL, and every database a lone surrogate.
        "detail": trial.detail.replace("\0", " ").encode(errors="replace").decode(),
        "measured_at": trial.measured_at,
    }


def _plain_row(item: Parameters | Model, target_id: int) -> dict[str, Any]:
    row = attrs.asdict(item, recurse=False)
    del row["hardware"]
    return {**row, "target_id": target_id}


def _plain_reader(kind: type, *types: type) -> Callable[[Sequence[Any]], Any]:
    def read(row: Sequence[Any]) -> Any:
        try:
            return kind(_hardware(*row[:4]), *map(_typed, row[4:], types))
        except TypeError as error:
            raise DamagedRow(f"the {kind.__name__.lower()} row of {row[4]} is damaged ({error})") from None

    return read


def _read_record(row: Sequence[Any]) -> Record:
    key, entries, skipped, complete, basis, origin, published_at = row[4:]
    try:
        if not (type(key) is type(basis) is type(origin) is str and type(published_at) is float):
            raise TypeError("a column has the wrong type")
        return Record(
            _hardware(*row[:4]),
            key,
            tuple([_entry(*fields) for fields in _decode(entries)]),
            _skipped(skipped),
            bool(complete),
            basis,
            origin,
            published_at,
        )
    except _DAMAGE as error:
        raise DamagedRow(f"the record of {key} is damaged ({error})") from None


def _read_trial(row: Sequence[Any]) -> Trial:
    key, solver, config, outcome, time_ms, workspace, versions, detail, measured_at = row[4:]
    try:
        if outcome == Outcome.PASSED and time_ms is None:
            raise ValueError("it passed but has no time")
        return Trial(
            _hardware(*row[:4]),
            _typed(key, str),
            _typed(solver, str),
            _typed(_decode(config), dict),
            Outcome(outcome),
            _time(time_ms),
            _typed(workspace, int),
            _typed(_decode(versions), dict),
            _typed(detail, str),
            _typed(measured_at, float),
        )
    except _DAMAGE as error:
        raise DamagedRow(f"a trial of {key} is damaged ({error})") from None


# Few values of these two recur in every record.
@lru_cache(maxsize=256)
def _skipped(text: str) -> dict[str, Any]:
    return {solver: _typed(configs, list) for solver, configs in _typed(_decode(text), dict).items()}


@lru_cache(maxsize=256)
def _hardware(*columns: Any) -> Hardware:
    return Hardware(*map(_typed, columns, (str, str, str, int)))


def _entry(solver: Any, config: Any, time_ms: Any, workspace: Any, stamp: Any, algorithm: Any) -> Entry:
    if not (type(solver) is type(stamp) is type(algorithm) is str and type(workspace) is int):
        raise TypeError("an entry has a field of the wrong type")
    if not 0 <= workspace < 2**63:
        raise ValueError("a workspace is out of range")
    return Entry(solver, _typed(config, dict, _NONE), _time(time_ms), workspace, stamp, algorithm)


def _time(value: Any) -> float | None:
    if value is not None and not abs(value) < 1e39:
        raise ValueError("a time is out of range")
    return value


def _typed(value: Any, *types: type) -> Any:
    if type(value) not in types:
        raise TypeError(f"expected {types[0].__name__}, found {type(value).__name__}")
    return value


KINDS: dict[type, Kind] = {
    Record: Kind(schema.records, _record_row, _read_record),
    Trial: Kind(schema.trials, _trial_row, _read_trial),
    Parameters: Kind(schema.parameters, _plain_row, _plain_reader(Parameters, str, str, str, str)),
    Model: Kind(schema.models, _plain_row, _plain_reader(Model, str, str, float)),
}

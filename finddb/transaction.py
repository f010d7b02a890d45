"""Reads and writes that take effect together, or not at all."""

from __future__ import annotations

import importlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import attrs
import sqlalchemy as sa

from finddb import rows
from finddb.model import Hardware
from finddb.schema import header, targets

_BATCH = 250  # larger ones outlive the young generations, and cost more in garbage collection

T = TypeVar("T")


class Transaction:
    """A `kind` is one of `Record`, `Trial`, `Parameters` and `Model`."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._target_ids: dict[str, int] = {}

    def put(self, kind: type, items: Iterable[Any], *, sparing_origin: str | None = None) -> int:
        """Store items in place of earlier ones, except those of that origin. Returns their number."""
        table, to_row = rows.KINDS[kind].table, rows.KINDS[kind].to_row
        insert = self._insert(table)
        statement = insert.on_conflict_do_update(
            index_elements=list(table.primary_key),
            set_={column.name: insert.excluded[column.name] for column in table.c if not column.primary_key},
            where=table.c.origin != sa.bindparam("spared") if sparing_origin else None,
        )
        # Handing rows straight to the driver spares SQLAlchemy's work on each, which an import would feel.
        compiled = statement.compile(dialect=self._connection.dialect)
        arrange: Any = operator.itemgetter(*compiled.positiontup) if compiled.positional else dict
        count, spared = 0, {"spared": sparing_origin}
        for batch in batches(items):
            values = [arrange(to_row(item, self._target_id(item.hardware)) | spared) for item in batch]
            self._connection.exec_driver_sql(str(compiled), values)
            count += len(batch)
        return count

    def counterparts(self, kind: type[T], items: Sequence[Any]) -> list[T | None]:
        """For each of a batch of items, the stored one that `put` would replace."""
        stored = rows.KINDS[kind]
        statement = stored.select().where(targets.c.name.in_({item.hardware.name for item in items}))
        if "key" in stored.table.c:
            statement = statement.where(stored.table.c.key.in_({item.key for item in items}))
        found = {item.slot: item for item in map(stored.read, self._connection.execute(statement).all())}
        return [found.get(item.slot) for item in items]

    def delete(self, kind: type, hardware: Hardware, keys: Sequence[str]) -> int:
        table = rows.KINDS[kind].table
        target_id = sa.select(targets.c.id).where(targets.c.name == hardware.name).scalar_subquery()
        doomed = table.delete().where(table.c.target_id == target_id)
        return sum(self._connection.execute(doomed.where(table.c.key.in_(b))).rowcount for b in batches(keys))

    def announce(self) -> None:
        """Tell running processes that their picks may have changed."""
        self._connection.execute(header.update().values(generation=header.c.generation + 1))

    def _insert(self, table: sa.Table) -> Any:
        return importlib.import_module(f"sqlalchemy.dialects.{self._connection.dialect.name}").insert(table)

    def _target_id(self, hardware: Hardware) -> int:
        if hardware.name not in self._target_ids:
            find = sa.select(targets.c.id).where(targets.c.name == hardware.name)
            if self._connection.scalar(find) is None:
                self._connection.execute(
                    self._insert(targets).values(attrs.asdict(hardware)).on_conflict_do_nothing()
                )
            self._target_ids[hardware.name] = self._connection.execute(find).scalar_one()
        return self._target_ids[hardware.name]


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, _BATCH)):
        yield batch

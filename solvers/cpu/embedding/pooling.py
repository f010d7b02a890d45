"""The forward kernel: each task pools a stretch of bags."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from solvers.cpu.embedding.arguments import Call, Sizes, weights_of
from solvers.cpu.embedding.rows import Columns, LongSum, Span, Style, reciprocal
from solvers.cpu.jit.builder import Builder
from solvers.cpu.jit.kernel import Routine, routine
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.records import Table
from solvers.cpu.jit.values import Int, Vec
from solvers.cpu.micro.walking import share

# A long bag is summed in parts, which keeps its rounding error small and its rows in the cache.
_ROWS_IN_A_PART = 64


class Pooling(NamedTuple):
    sizes: Sizes
    tasks: int
    prefetch_of: Table  # by table: how many indices ahead


def pooling_routine(style: Style, weights_dtype: str, out_dtype: str, scaling: str) -> Routine:
    return routine(_pool, style, weights_dtype, out_dtype, scaling)


def _pool(k: Builder, style: Style, weights_dtype: str, out_dtype: str, scaling: str) -> None:
    task, p = k.task(Pooling)
    call, sizes = Call.of(task), p.sizes
    bags = sizes.features * sizes.batch

    def bag_after(work: Int) -> Int:
        """An index and a bag count as equal work."""
        return k.first_where(lambda bag: call.offsets[bag] + bag >= work, bags)

    first_bag, stop_bag = map(bag_after, share(k, call.index_count + bags, p.tasks, task.number))
    with k.loop(k.ceil_div(stop_bag, sizes.batch), start=first_bag // sizes.batch) as feature:
        table, base = sizes.table_of[feature], feature * sizes.batch
        first, stop = k.max(first_bag, base), k.min(stop_bag, base + sizes.batch)
        columns, ahead = Columns(k, style, sizes.dim_of[table]), p.prefetch_of[table]
        weights, last = weights_of(task, table, weights_dtype), call.offsets[stop] - 1
        out = call.out.cast(out_dtype) + sizes.column_of[feature]

        def terms(position: Int, block: Sequence[Span]) -> Iterator[tuple[Pointer, Vec | None]]:
            upcoming = weights + call.index_at(k, k.min(position + ahead, last)) * columns.dim
            columns.prefetch_block(upcoming, block)
            index = call.index_at(k, position)
            with k.when(index >= 0):
                factor = (call.sample_weights + position).load(1) if scaling == "weighted" else None
                yield weights + index * columns.dim, factor

        def pool_bag(start: Int, end: Int, result: Pointer) -> None:
            factor = reciprocal(k.max(end - start, 1)) if scaling == "mean" else None

            def write(span: Span, total: Vec) -> None:
                span.store(result, total if factor is None else total * factor.spread(span.lanes))

            for is_short in k.branch(end - start <= _ROWS_IN_A_PART):
                if is_short:
                    for span, total in columns.sum_rows(start, end, terms):
                        write(span, total)
                    continue
                parts = LongSum(task.scratch)
                for span in columns:
                    parts[span] = k.zero(lanes=span.lanes)
                with k.loop(end, start=start, step=_ROWS_IN_A_PART) as part:
                    for span, total in columns.sum_rows(part, k.min(part + _ROWS_IN_A_PART, end), terms):
                        parts.add(span, total)
                for span in columns:
                    write(span, parts[span])

        with k.loop(k.min(call.offsets[first] + ahead, last + 1), start=call.offsets[first]) as position:
            columns.prefetch(weights + call.index_at(k, position) * columns.dim)
        with k.loop(stop, start=first) as bag:
            pool_bag(call.offsets[bag], call.offsets[bag + 1], out + (bag - base) * sizes.total_dim)

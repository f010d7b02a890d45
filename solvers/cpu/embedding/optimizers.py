"""The update of one row from its summed gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from solvers.cpu.embedding.arguments import Call, number_from_bits
from solvers.cpu.embedding.rounding import RowRounding
from solvers.cpu.embedding.rows import Columns, Span, reciprocal
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Int, Vec

NewWeights = Callable[[Span], Vec]


class Optimizer(NamedTuple):
    name: str
    decay: str
    rounds_stochastically: bool


class Row(NamedTuple):
    key: Int
    dim: Int
    weights: Pointer
    state: Pointer


def update_row(optimizer: Optimizer, call: Call, columns: Columns, row: Row, gradient: Pointer) -> None:
    lr, eps, decay = map(number_from_bits, (call.lr, call.eps, call.weight_decay))

    def sgd(span: Span) -> Vec:
        return span.load(row.weights) - lr.spread(span.lanes) * span.load(gradient)

    def adagrad(span: Span) -> Vec:
        g = span.load(gradient)
        squares = span.load(row.state) + g * g
        span.store(row.state, squares)
        step = lr.spread(span.lanes) * g / (squares.intrinsic("sqrt") + eps.spread(span.lanes))
        return span.load(row.weights) - step

    def rowwise_adagrad() -> NewWeights:
        def square(span: Span) -> Vec:
            u = span.load(gradient)
            if optimizer.decay == "l2":
                u += decay.spread(span.lanes) * span.load(row.weights)
            return u * u

        squares = row.state.load(1) + columns.sum(square) * reciprocal(columns.k.int(columns.dim))
        row.state.store(squares)
        rate = lr / (squares.intrinsic("sqrt") + eps)
        kept = 1.0 - (rate if optimizer.decay == "l2" else lr) * decay

        def new_weights(span: Span) -> Vec:
            weights = span.load(row.weights)
            if optimizer.decay != "none":
                weights *= kept.spread(span.lanes)
            return weights - rate.spread(span.lanes) * span.load(gradient)

        return new_weights

    new_weights = {"sgd": sgd, "adagrad": adagrad}.get(optimizer.name) or rowwise_adagrad()
    rounded = RowRounding(call.seed, row.key) if optimizer.rounds_stochastically else None
    for block in columns.blocks():
        # With no store between them, the vectors' long chains of arithmetic can overlap.
        values = [(span, new_weights(span)) for span in block]
        if rounded:
            values = [(span, rounded(span, value)) for span, value in values]
        for span, value in values:
            span.store(row.weights, value)

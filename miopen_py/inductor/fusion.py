"""Moves the marked sums of norms into the convolutions beside them, in the joint graph of both passes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from miopen_py.contracts.problem import Problem
from miopen_py.errors import BadProblem, NoSolution
from miopen_py.graph import formats
from miopen_py.handle import Handle
from miopen_py.inductor import operators
from miopen_py.inductor.convolutions import hint
from miopen_py.torch.operators import handle_of

aten, ours = torch.ops.aten, torch.ops.miopen_py

_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default)
# What the partitioner needs to know of a node: its pass, and whether a checkpoint recomputes it.
_INHERITED = ("partitioner_tag", "recompute", "ac_graph_id", "stack_trace", "seq_nr", "custom")


class Fusion(CustomGraphPass):
    """Inductor's `joint_custom_post_pass`. It runs the user's own first, and notes our operators' calls."""

    def __init__(self, users: Any, ahead: Callable[[list[tuple[Handle, Problem]]], Any]) -> None:
        """`ahead` hears of the problems before Inductor writes its own kernels."""
        self._ahead = ahead
        users = users or torch._inductor.config.joint_custom_post_pass or []
        self._users = list(users) if isinstance(users, list | tuple) else [users]
        self._calls: list[tuple[Any, Any, torch.device]] = []

    def __deepcopy__(self, memo: Any) -> Fusion:
        return self

    def uuid(self) -> str:
        return __name__  # all that it does is in the graphs by which Inductor's cache goes

    def __call__(self, graph: Graph) -> None:
        for users in self._users:
            users(graph)
        for node in [node for node in graph.nodes if node.target in operators.SOLVED and node.args[-2]]:
            for at in range(1 if node.target is not ours.convolution_backward_weights.default else 2):
                node.update_arg(at, _channels_last(node.args[at]) or node.args[at])
        for target, fuse in (
            (operators.mark_statistics, _with_statistics),
            (operators.mark_gradient_sums, _with_sums),
        ):
            for mark in graph.find_nodes(op="call_function", target=target):
                sums = fuse(mark) or mark.args[:2]
                for user in list(mark.users):
                    user.replace_all_uses_with(sums[user.args[1]])
                    graph.erase_node(user)
                graph.erase_node(mark)
        graph.eliminate_dead_code()
        for node in graph.nodes:
            node.meta.pop("channels_last", None)
            if node.target in operators.SOLVED:
                self._calls.append((node.target, _values(node.args), _value(node.args[0]).device))
        self._ahead(self.problems({}))

    def problems(self, sizes: Mapping[Any, int]) -> list[tuple[Handle, Problem]]:
        """Those of a step in which the graph's symbols have these values."""

        def size(side: Any) -> Any:
            value = side.node.expr.subs(sizes) if isinstance(side, torch.SymInt) else None
            return int(value) if value is not None and value.is_number else hint(side)

        return [
            (handle_of(given[-1], device), _problem(target, given, size))
            for target, given, device in self._calls
        ]


def _value(node: Any) -> Any:
    return node.meta["val"]


def _values(arguments: Any) -> Any:
    return map_arg(arguments, _value)


def _problem(target: Any, arguments: Any, size: Callable[[Any], Any]) -> Problem:
    def described(value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return (
            SimpleNamespace(shape=tuple(map(size, value.shape)), dtype=value.dtype)
            if is_tensor
            else size(value)
        )

    return operators.problem_of(target, map_aggregate(arguments, described))


def _insert(target: Any, arguments: tuple[Any, ...], before: Node, like: Node | None = None) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments)
    with torch._guards.detect_fake_mode(given := _values(arguments)), enable_python_dispatcher():
        node.meta["val"] = target(*given)
    if target in operators.SOLVED:
        node.meta["eager_input_vals"] = given, {}  # Inductor then keeps the operands' strides
    node.meta |= {name: value for name, value in (like or before).meta.items() if name in _INHERITED}
    return node


def _has_channels_last(node: Node) -> bool:
    shape, strides = ([*map(hint, sides)] for sides in (_value(node).shape, _value(node).stride()))
    wanted = formats.dense_strides(tuple(shape), True)
    return all(side == 1 or one == other for side, one, other in zip(shape, strides, wanted, strict=True))


def _originals(node: Node) -> list[Node]:
    """The earlier nodes with the same values at the same indices, and then this one."""
    found, order = [], list(range(_value(node).dim()))
    while True:
        if order == sorted(order):
            found.append(node)
        if node.target is aten.permute.default:
            order = [node.args[1][axis] % len(order) for axis in order]
        elif node.target not in _COPIES:
            return found[::-1]
        node = node.args[0]


def _channels_last(node: Node) -> Node | None:
    """The first node that has these values with channels last. A concatenation of such tensors is one."""
    first, *_ = originals = _originals(node)
    if first.target is aten.cat.default and not _has_channels_last(first):
        parts = [_channels_last(part) for part in first.args[0]]
        if "channels_last" not in first.meta and None not in parts:
            first.meta["channels_last"] = _insert(aten.cat.default, (parts, *first.args[1:]), first)
        originals.insert(0, first.meta.get("channels_last", first))
    return next(filter(_has_channels_last, originals), None)


def _fused(target: Any, arguments: tuple[Any, ...], conv: Node, replaced: Node) -> list[Node] | None:
    """Puts the operator in the place of `replaced`, if it has a solver, and returns its two sums."""
    try:
        problem = _problem(target, _values(arguments), hint)
        with unset_fake_temporarily():
            handle_of(arguments[-1], _value(conv).device).engine.dispatcher.find_unmeasured(problem)
    except (BadProblem, NoSolution):
        return None
    fused = _insert(target, arguments, replaced, conv)
    result, sums = (_insert(operator.getitem, (fused, at), replaced, conv) for at in range(2))
    pair = [_insert(aten.select.int, (sums, 0, at), replaced, conv) for at in range(2)]
    replaced.replace_all_uses_with(result)
    replaced.graph.erase_node(replaced)
    return pair


def _with_statistics(mark: Node) -> list[Node] | None:
    conv, per_image = _originals(mark.args[2])[0], mark.args[3]
    if conv.target is not ours.convolution.default:
        return None
    return _fused(operators.with_statistics, (*conv.args[:3], per_image, *conv.args[3:]), conv, conv)


def _with_sums(mark: Node) -> list[Node] | None:
    """The gradient is that of a convolution's input, perhaps plus another, perhaps masked by a ReLU."""
    _, _, gradient, norm_input, *norm = mark.args
    replaced = _originals(gradient)[0]
    if replaced.target is torch.ops.prims.convert_element_type.default and replaced.args[1] == torch.float32:
        replaced = _originals(replaced.args[0])[0]  # autocast runs group norms in fp32
    conv, others = replaced, {"residual": None, "gate": None}
    if (gate := _gate_of(conv)) is not None:
        others["gate"], conv = gate, _only_used(conv.args[2])
    if conv is not None and conv.target is aten.add.Tensor and not conv.kwargs:
        terms = sorted(conv.args, key=_merit)
        others["residual"], conv = terms[0], _only_used(terms[1])
    if conv is None or conv.target is not ours.convolution_backward_data.default:
        return None
    images = [*others.values(), norm_input]
    if not all(one is None or (_is_like(one, conv) and _channels_last(one)) for one in images):
        return None
    operands = (*conv.args[:2], *(one and _channels_last(one) for one in images), *norm, *conv.args[3:])
    return _fused(operators.with_sums, operands, conv, replaced) if _has_channels_last(replaced) else None


def _gate_of(node: Node) -> Node | None:
    """Of `where(gate <= 0, 0, gradient)`."""
    if node.target is not aten.where.self:
        return None
    test, zero, _ = node.args
    fill = {aten.scalar_tensor.default: 0, aten.full.default: 1}.get(zero.target)
    is_relu = (
        test.target is aten.le.Scalar and test.args[1] == 0 and fill is not None and zero.args[fill] == 0
    )
    return test.args[0] if is_relu else None


def _only_used(node: Any) -> Node | None:
    """The first of its originals, unless anything else reads one of them."""
    if not isinstance(node, Node):
        return None
    first = _originals(node)[0]
    while len(node.users) == 1 and node is not first:
        node = node.args[0]
    return node if len(node.users) == 1 else None


def _merit(term: Any) -> int:
    """Of two convolutions, the one without a stride has the fuller tiles."""
    conv = _only_used(term)
    if conv is None or conv.target is not ours.convolution_backward_data.default:
        return 0
    return 1 + (max(conv.args[3]) == 1)


def _is_like(node: Any, other: Node) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    if not isinstance(node, Node) or not isinstance(one := _value(node), torch.Tensor):
        return False
    return one.dtype == _value(other).dtype and statically_known_true(sym_eq(one.shape, _value(other).shape))

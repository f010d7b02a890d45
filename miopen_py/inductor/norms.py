"""Batch, instance and group norms in one form, whose sums over pixels a convolution can take over.

PyTorch's own formulas for the last two reshape their input, which transposes it if its channels are last.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from miopen_py.graph import formats
from miopen_py.inductor.convolutions import depends_on_data, hint, laid_out
from miopen_py.inductor.operators import mark_gradient_sums, mark_statistics
from miopen_py.torch import devices, lowering
from miopen_py.torch.arrays import DTYPES
from miopen_py.torch.layers import Layers
from miopen_py.torch.lowering import Unsupported

_RUNNING = ("input", "running_mean", "running_var", "weight", "bias")
_GROUPED = ("input", "num_groups", "weight", "bias", "eps")
# Each function's parameters, and its defaults where they differ.
_NORMS = {
    F.batch_norm: ((*_RUNNING, "training", "momentum", "eps"), {"training": False, "per_image": False}),
    F.instance_norm: ((*_RUNNING, "use_input_stats", "momentum", "eps"), {}),
    F.group_norm: (_GROUPED, {}),
    torch.group_norm: (_GROUPED, {}),
}
_DEFAULTS = {
    **dict.fromkeys((*_RUNNING, "num_groups")),
    **{"training": True, "use_input_stats": True, "per_image": True, "momentum": 0.1, "eps": 1e-5},
}
_RELUS = (F.relu, torch.relu, torch.relu_, "relu", "relu_")
# By name: the function and its derivative, as in `NormGradientProblem`.
_ACTIVATIONS: dict[str, Any] = {
    "none": (lambda z, alpha: z, lambda dy, z, alpha: dy),
    "relu": (lambda z, alpha: z.relu(), lambda dy, z, alpha: torch.where(z <= 0, 0.0, dy)),
    "leakyrelu": (F.leaky_relu, lambda dy, z, alpha: torch.where(z > 0, dy, dy * alpha)),
    "silu": (lambda z, alpha: F.silu(z), lambda dy, z, alpha: dy * z.sigmoid() * (1 + z * (1 - z.sigmoid()))),
}


class _Form(NamedTuple):
    per_image: bool
    activation: str
    alpha: float
    dtype: torch.dtype  # of the result
    channels_last: bool  # likewise


def rewrite(graph: torch.fx.GraphModule, layers: Layers) -> None:
    """Changes Dynamo's graph in place. It still computes the same, with or without Inductor."""
    norms = [node for node in graph.graph.nodes if node.op == "call_function" and node.target in _NORMS]
    for node in norms:
        names, defaults = _NORMS[node.target]
        given = _DEFAULTS | defaults | dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        if (
            given["training"] is True
            and given["use_input_stats"] is True
            and _suits(given["input"], node, layers)
        ):
            _replace(node, given)
    if norms:
        graph.recompile()


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _suits(source: Node, norm: Node, layers: Layers) -> bool:
    x, y = _example(source), _example(norm)
    if type(x) is not torch._subclasses.FakeTensor or x.dtype not in DTYPES or not 3 <= x.dim() <= 5:
        return False
    if depends_on_data(x) or 0 in map(hint, x.shape):
        return False
    try:
        return _format(y) is not None and not devices.is_host(layers.handle_for(x.device))
    except Unsupported:
        return False


def _format(tensor: torch.Tensor) -> bool | None:
    """Whether its channels are last; None if it is dense in neither order."""
    shape, strides = (tuple(map(hint, sides)) for sides in (tensor.shape, tensor.stride()))
    return next((last for last in (False, True) if strides == formats.dense_strides(shape, last)), None)


def _replace(norm: Node, given: dict[str, Any]) -> None:
    activation = _activation(norm.next) if list(norm.users) == [norm.next] else None
    last, y, graph = norm.next if activation else norm, _example(norm), norm.graph
    form = _Form(given["per_image"], *(activation or ("none", 0.0)), y.dtype, bool(_format(y)))
    x = given["input"]
    if (offset := _bias_of(x)) is not None:
        with graph.inserting_before(x):
            x.update_arg(2, graph.call_method("detach", (offset,)))
    names = ("weight", "bias", "running_mean", "running_var", "num_groups", "momentum", "eps")
    with graph.inserting_before(norm):
        replacement = graph.call_function(normalised, (x, offset, *(given[name] for name in names), *form))
    replacement.meta = last.meta
    last.replace_all_uses_with(replacement)
    for node in dict.fromkeys((last, norm)):
        graph.erase_node(node)


def _bias_of(node: Node) -> Node | None:
    """Of a convolution of a batch, if nothing else uses its result."""
    if node.target not in lowering.FUNCTIONS or len(node.users) > 1 or len(node.args) < 3:
        return None
    return node.args[2] if _example(node).dim() == _example(node.args[1]).dim() else None


def _activation(node: Node) -> tuple[str, float] | None:
    if node.op not in ("call_function", "call_method") or len(node.all_input_nodes) != 1 or not node.args:
        return None
    if node.target in _RELUS:
        return "relu", 0.0
    if node.target is F.silu:
        return "silu", 0.0
    if node.target is F.leaky_relu:
        slope: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("negative_slope", 0.01)
        return "leakyrelu", float(slope)
    return None


def normalised(
    x: Any,
    offset: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    groups: Any,
    momentum: Any,
    eps: Any,
    *form: Any,
) -> torch.Tensor:
    """`offset` is the bias of the convolution that made x. Its gradient then needs no pass over a tensor."""
    y, mean, variance = _Normalise.apply(x, offset, weight, bias, groups, eps, described := _Form(*form))
    if running_mean is not None:
        count = _count(x, described)
        with torch.no_grad():
            for running, new in ((running_mean, mean), (running_var, variance * count / (count - 1))):
                running.copy_((1 - momentum) * running.float() + momentum * new.mean(0))
    if y.dim() == 3:
        return laid_out(y, described.channels_last)
    last = torch.channels_last if y.dim() == 4 else torch.channels_last_3d
    return y.contiguous(memory_format=last if described.channels_last else torch.contiguous_format)


def _count(x: torch.Tensor, form: _Form) -> Any:
    """Of the terms of one sum."""
    return math.prod(x.shape[2:]) * (1 if form.per_image else x.shape[0])


def _axes(x: torch.Tensor, form: _Form) -> list[int]:
    return [0] * (not form.per_image) + [*range(2, x.dim())]


def _spread(values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """From the shape of a sum, (images or 1, channels), to one that broadcasts with x."""
    return values[(..., *[None] * (x.dim() - 2))]


def _group_means(values: torch.Tensor, groups: int | None) -> torch.Tensor:
    """For each channel, the mean of its group's."""
    if groups is None:
        return values
    grouped = values.unflatten(1, (groups, -1))
    return grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1).contiguous()


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Any, offset: Any, weight: Any, bias: Any, groups: Any, eps: Any, form: _Form
    ) -> Any:
        variance, own_mean = (
            one.view(-1, x.shape[1]) for one in torch.var_mean(x.float(), _axes(x, form), correction=0)
        )
        own_mean, variance = mark_statistics(own_mean, variance, x, form.per_image)
        mean = _group_means(own_mean, groups)
        if groups is not None:
            variance = _group_means(variance + (own_mean - mean).square(), groups)
        reciprocal = (variance + eps).rsqrt()
        scale = reciprocal if weight is None else reciprocal * weight
        shift = torch.zeros_like(mean) if bias is None else bias.float().expand_as(mean).contiguous()
        z = (x - _spread(mean, x)) * _spread(scale, x) + _spread(shift, x)
        ctx.save_for_backward(x, own_mean, mean, reciprocal, scale, shift)
        ctx.groups, ctx.form = groups, form
        ctx.mark_non_differentiable(mean, variance)
        ctx.set_materialize_grads(False)
        return _ACTIVATIONS[form.activation][0](z, form.alpha).to(form.dtype), mean, variance

    @staticmethod
    def backward(ctx: Any, dy: Any, *unused: Any) -> Any:
        if dy is None:
            return (None,) * 7
        (x, own_mean, mean, reciprocal, scale, shift), form = ctx.saved_tensors, ctx.form
        centred = x - _spread(mean, x)
        z = centred * _spread(scale, x) + _spread(shift, x)
        # If Inductor stores this, it should take no more bytes than x.
        dz = _ACTIVATIONS[form.activation][1](dy, z, form.alpha).to(x.dtype)
        sums = (terms.sum(_axes(x, form), dtype=torch.float32).view_as(mean) for terms in (dz, dz * centred))
        first, second = mark_gradient_sums(*sums, dy, x, mean, scale, shift, *form[:3])
        count = _count(x, form)
        constant = _group_means(first * scale, ctx.groups) / count
        slope = _group_means(second * scale, ctx.groups) * reciprocal.square() / count
        dx = dz * _spread(scale, x) - centred * _spread(slope, x) - _spread(constant, x)
        if ctx.groups is None:  # the mean takes any offset away
            total = torch.zeros_like(first)
        else:
            total = first * scale - count * (constant + (own_mean - mean) * slope)
        gradients = (
            dx.to(x.dtype),
            *(one.sum(0) if form.per_image else one[0] for one in (total, second * reciprocal, first)),
        )
        wanted = zip(gradients, ctx.needs_input_grad, strict=False)
        return *(gradient if is_wanted else None for gradient, is_wanted in wanted), None, None, None

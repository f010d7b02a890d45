"""The backend of `torch.compile(model, backend="miopen_py")`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from miopen_py import api
from miopen_py.errors import BadSetting
from miopen_py.execution import categories
from miopen_py.torch import watching
from miopen_py.torch.region import Declined, Region
from miopen_py.torch.session import Convolving, Session

_KEPT_MODELS = 8  # PyTorch reuses one graph for every instance of a class


def backend(
    graph: Any, examples: list[Any], options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """`options` may have `handle` and `capture`, as `optimize` takes them."""
    given = {"handle": None, "capture": None, **(options or {})}
    if unknown := given.keys() - {"handle", "capture"}:
        raise BadSetting(f"the miopen_py backend has the options handle and capture, not {min(unknown)}")
    categories.enabled(given["capture"])
    session = Session(given["handle"] and api.resolve_handle(given["handle"]), given["capture"])
    # Parameters and buffers arrive as arguments, among the real inputs.
    placeholders = [node for node in graph.graph.nodes if node.op == "placeholder"]
    fixed = [
        isinstance(example, torch.nn.Parameter) or "_buffers_" in node.name
        for node, example in zip(placeholders, examples, strict=True)
    ]
    trains_norms = any("num_batches_tracked" in node.name for node in placeholders)
    regions: dict[tuple[int, ...], Region] = {}
    lock = threading.Lock()

    def region_of(arguments: tuple[Any, ...]) -> Region:
        held = [argument if is_fixed else None for argument, is_fixed in zip(arguments, fixed, strict=True)]

        def forward(*inputs: Any) -> Any:
            remaining = iter(inputs)
            return graph.forward(
                *(h if is_fixed else next(remaining) for h, is_fixed in zip(held, fixed, strict=True))
            )

        key = tuple(map(id, held))
        with lock:
            if key not in regions:
                if len(regions) >= _KEPT_MODELS:
                    del regions[next(iter(regions))]
                regions[key] = Region(session, forward, list, dict)
            return regions[key]

    def run(*arguments: Any) -> Any:
        if not (torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in arguments)):
            inputs = tuple(a for a, is_fixed in zip(arguments, fixed, strict=True) if not is_fixed)
            try:
                return region_of(arguments)(inputs, {})
            except Declined:
                pass
        if trains_norms:
            watching.written(a for a, is_fixed in zip(arguments, fixed, strict=True) if is_fixed)
        with Convolving(session, "", "", {}):
            return graph.forward(*arguments)

    return run

"""Runs the operations between layers: by the target's own kernel where it has one, else by PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import torch

from miopen_py.execution.command import Command, KernelCommand
from miopen_py.handle import Handle
from miopen_py.torch import arrays, vocabulary
from miopen_py.torch.fusing import Glue
from miopen_py.torch.glue_kernels import kernel_for
from miopen_py.torch.graph import Node, Value

Tensors = dict[Value, torch.Tensor]


class GlueRunner:
    """Drops each intermediate tensor after its last use, as the model's own Python would."""

    def __init__(self, handle: Handle, glue: Glue) -> None:
        self._handle, self._glue = handle, glue
        last_user = {value: node for node in glue.nodes for value in (*node.results, *node.reads)}
        self._dying: dict[Node, list[Value]] = {node: [] for node in glue.nodes}
        for value, node in last_user.items():
            if value.constant is None and value not in glue.writes:
                self._dying[node].append(value)

    def __call__(self, tensors: Mapping[Value, torch.Tensor], resized: bool = False) -> Tensors:
        local = {value: tensors[value] for value in self._glue.reads}
        for node, dying in self._dying.items():
            if (kernel := kernel_for(self._handle, node, local)) is None:
                node.run(local)
            else:
                out = local[node.results[0]] = kernel.empty(local[node.reads[0]])
                kernel.writing(out)()
            for value in node.results if resized else ():
                value.check_stands_for(local[value])
            for value in dying:
                del local[value]
        return local

    def command(self, tensors: Tensors) -> Command:
        """For a replay, whose tensors are fixed."""
        if (calls := self._kernel_calls(tensors)) is None:
            return Command(partial(self._run_into, tensors))
        return KernelCommand(lambda: [call() for call in calls])

    def _kernel_calls(self, tensors: Tensors) -> list[Callable[[], None]] | None:
        """None unless kernels do all the work, with nothing but views between them."""
        local, calls, unwritten = (
            {value: tensors[value] for value in self._glue.reads},
            [],
            set(self._glue.writes),
        )
        for node in self._glue.nodes:
            result = node.results[0]
            if (kernel := kernel_for(self._handle, node, local)) is not None:
                out = local[result] = (
                    tensors[result] if result in unwritten else kernel.empty(local[node.reads[0]])
                )
                if not kernel.fits(out):
                    return None
                calls.append(kernel.writing(out))
                unwritten.discard(result)
            elif node.kind in vocabulary.VIEWS and node.reads[0] in local:
                node.run(local)
                if not torch._C._is_alias_of(local[result], local[node.reads[0]]):
                    return None
            else:
                return None
        return None if unwritten else calls

    def _run_into(self, tensors: Tensors) -> None:
        # A cast that autocast has cached would be freed under a CUDA graph.
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            for value, result in self(tensors).items():
                arrays.copy(self._handle, result, tensors[value])
        finally:
            torch.set_autocast_cache_enabled(cached)

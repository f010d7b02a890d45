"""Embedding tables as a module whose backward pass is also the optimiser's step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from miopen_py.api import find_embedding
from miopen_py.errors import BadOperand, BadProblem
from miopen_py.graph.front_end import surveyed
from miopen_py.handle import Handle
from miopen_py.kept_handle import KeptHandle
from miopen_py.problems.embedding import steps
from miopen_py.problems.embedding.problem import EmbeddingProblem
from miopen_py.torch import arrays, devices
from miopen_py.torch.embedding_steps import Pool

_TYPES = {name: dtype for dtype, name in arrays.DTYPES.items()}
_DECIDED_BY_CALLS = ("batch", "direction", "weighted")


class EmbeddingTables(torch.nn.Module):
    """`module(indices, offsets, per_sample_weights=None)` gives the pooled (batch, ΣD) tensor.

    `backward()` updates the tables in place, and leaves their `grad` as None, so no other optimiser moves
    them. `options` are fields of `EmbeddingProblem`. `lr`, `eps` and `weight_decay` may be set at any time.
    """

    def __init__(
        self,
        tables: Sequence[tuple[int, int]],
        *,
        lr: float = 0.01,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        handle: Handle | None = None,
        device: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if decided := [name for name in _DECIDED_BY_CALLS if name in options]:
            raise BadProblem(f"EmbeddingTables takes no {decided[0]}: each call decides it")
        self._template = problem = EmbeddingProblem(tables=tables, batch=1, **options)
        if weight_decay and (problem.optimizer != "rowwise_adagrad" or problem.weight_decay_mode == "none"):
            raise BadProblem('weight_decay needs rowwise_adagrad, with weight_decay_mode "l2" or "decouple"')
        self.lr, self.eps, self.weight_decay, self._kept = lr, eps, weight_decay, KeptHandle(handle)
        if device is None and handle is not None:
            device = devices.device_of(handle)
        self.weights = torch.nn.ParameterList(
            torch.empty(rows, dim, dtype=_TYPES[problem.weights_dtype], device=device)
            for rows, dim in problem.tables
        )
        shapes = [] if problem.optimizer == "sgd" else problem.state_shapes
        self.state = _State(torch.empty(shape, dtype=torch.float32, device=device) for shape in shapes)
        # Holds the output's type, which casts of the model then change.
        like_output = torch.empty(0, dtype=_TYPES[problem.grad_dtype], device=device)
        self.register_buffer("_output", like_output, persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Uniform weights within ±1/√rows, as in DLRM, and zeroed state."""
        for table in self.weights:
            torch.nn.init.uniform_(table, -(len(table) ** -0.5), len(table) ** -0.5)
        for state in self.state:
            state.zero_()

    def problems(self, batch: int, *, weighted: bool = False) -> list[EmbeddingProblem]:
        """The forward and backward problems that such a call looks up, for `tune`."""
        types = (arrays.DTYPES.get(t.dtype, str(t.dtype)) for t in (self.weights[0], self._output))
        return list(steps.problems_of_call(self._template, batch, weighted, *types))

    def forward(
        self, indices: torch.Tensor, offsets: torch.Tensor, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(indices, offsets, per_sample_weights)
        self._check(indices=indices, offsets=offsets, per_sample_weights=per_sample_weights)
        scales = None if per_sample_weights is None else per_sample_weights.float()
        tables = list(self.weights)
        trained = {table.requires_grad and torch.is_grad_enabled() for table in tables}
        if len(trained) > 1:
            raise BadOperand("a step updates every table, so frozen tables need a module of their own")
        if any(trained) and not all(table.is_leaf for table in tables):
            raise BadOperand("a step updates tables in place, so they cannot be computed from other tensors")
        problems = self.problems(steps.batch_of(self._template, offsets.numel()), weighted=scales is not None)
        if (found := surveyed.get()) is not None:
            found += [(self._handle(), problem) for problem in problems[: 1 + any(trained)]]
            return self._output.new_zeros(problems[0].output_shape).requires_grad_(any(trained)).clone()
        return Pool.apply(self, problems, torch.is_grad_enabled(), indices, offsets, scales, *tables)

    def _check(self, **tensors: Any) -> None:
        device = self.weights[0].device
        for name, tensor in tensors.items():
            if tensor is None and name == "per_sample_weights":
                continue
            if not isinstance(tensor, torch.Tensor) or tensor.device != device:
                raise BadOperand(f"{name} must be a tensor on {device}, as the tables are")
            wanted = tuple(_TYPES) if name == "per_sample_weights" else ("int32", "int64")
            if arrays.ARRAY_TYPES.get(tensor.dtype) not in wanted:
                raise BadOperand(f"{name} must be {' or '.join(wanted)}, not {tensor.dtype}")

    def _handle(self) -> Handle:
        device, given = self.weights[0].device, self._kept.handle
        if (handle := devices.handle_for(given, device)) is None:
            raise BadOperand(devices.why_unserved(given, device))
        return handle

    def _call(self, problem: EmbeddingProblem, **arguments: Any) -> None:
        handle = self._handle()

        def converted(value: Any) -> Any:
            if isinstance(value, list):
                return [arrays.array(handle, tensor) for tensor in value]
            return arrays.array(handle, value) if isinstance(value, torch.Tensor) else value

        find_embedding(problem, handle)(**{name: converted(value) for name, value in arguments.items()})

    def extra_repr(self) -> str:
        return f"pooling={self._template.pooling}, optimizer={self._template.optimizer}, lr={self.lr}"


class _State(torch.nn.Module):
    """Buffers that follow the model to another device, but stay in fp32."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        super().__init__()
        for number, tensor in enumerate(tensors):
            self.register_buffer(str(number), tensor)

    def __getitem__(self, table: int) -> torch.Tensor:
        return self.get_buffer(str(range(len(self))[table]))

    def __len__(self) -> int:
        return len(self._buffers)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> _State:
        def in_fp32(tensor: torch.Tensor) -> torch.Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(in_fp32, recurse)

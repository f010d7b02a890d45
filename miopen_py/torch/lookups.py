"""What a backward pass needs when one set of tables was called more than once, or is frozen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs
import torch

from miopen_py.contracts.cached import cached
from miopen_py.problems.embedding.bounds import PRUNED, ordered_offsets
from miopen_py.problems.embedding.problem import EmbeddingProblem

_ELEMENTS_AT_ONCE = 1 << 24


@attrs.frozen(eq=False, slots=False)
class Lookup:
    """One call that has passed its forward check, with its incoming gradient."""

    problem: EmbeddingProblem
    indices: torch.Tensor
    offsets: torch.Tensor
    scales: torch.Tensor | None
    grad_output: torch.Tensor

    def lengths(self) -> torch.Tensor:
        """Of the bags, as (features, batch)."""
        return self._ordered.diff().view(self.problem.feature_count, self.problem.batch)

    def features(self) -> Iterator[slice]:
        """Where each feature's indices are."""
        starts = self._ordered[:: self.problem.batch].tolist()
        return map(slice, starts, starts[1:])

    @cached
    def _ordered(self) -> torch.Tensor:
        if self.problem.bounds == "fatal":
            return self.offsets.long()
        on_host = self.offsets.to("cpu", torch.int64, copy=True).numpy()
        return torch.from_numpy(ordered_offsets(on_host, len(self.indices))).to(self.offsets.device)


def merged(lookups: Sequence[Lookup]) -> Lookup:
    """One call with all their bags, so that a row which several touch is still updated once."""
    if len(lookups) == 1:
        return lookups[0]
    by_feature = zip(*(one.features() for one in lookups), strict=True)
    pieces = [piece for places in by_feature for piece in zip(lookups, places, strict=True)]
    indices = torch.cat([one.indices[place] for one, place in pieces])
    lengths = torch.cat([one.lengths() for one in lookups], dim=1)
    scales = None
    if weighted := any(one.scales is not None for one in lookups):
        ones = torch.ones(len(indices), device=indices.device, dtype=torch.float32)
        scales = torch.cat(
            [ones[: at.stop - at.start] if one.scales is None else one.scales[at] for one, at in pieces]
        )
    return Lookup(
        lookups[0].problem.replace(batch=lengths.shape[1], weighted=weighted),
        indices,
        torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0)),
        scales,
        torch.cat([one.grad_output for one in lookups]),
    )


def scales_gradient(lookup: Lookup, tables: Sequence[torch.Tensor]) -> torch.Tensor:
    """By PyTorch, since our kernels give it only together with the update."""
    problem, lengths = lookup.problem, lookup.lengths()
    gradient = torch.zeros_like(lookup.indices, dtype=torch.float32)
    for feature, place in enumerate(lookup.features()):
        table, dim = tables[problem.feature_table_map[feature]], problem.dims[feature]
        incoming = lookup.grad_output.narrow(1, problem.columns[feature], dim).float()
        wholes = (lookup.indices[place].long(), torch.repeat_interleave(lengths[feature]), gradient[place])
        for rows, bags, part in zip(
            *(whole.split(_ELEMENTS_AT_ONCE // dim) for whole in wholes), strict=True
        ):
            used = table[rows.where((rows >= 0) & (rows < len(table)), 0)]
            part.copy_((incoming[bags] * used).sum(1).where(rows != PRUNED, 0))
    return gradient

"""The launches of the backward pass: sort the indices by row, list the runs, update their rows."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import miopen_py as mi
from solvers.gpu.conv.kernels.indexing import Divisor
from solvers.gpu.conv.planning.views import ceil_div, next_power_of_two
from solvers.gpu.device.bounds import INDEX_TYPES
from solvers.gpu.device.hardware import Hardware
from solvers.gpu.device.launch import BoundLaunch, Fixed, Integer, Launch, Pointer
from solvers.gpu.embedding import calls
from solvers.gpu.embedding.calls import Slot
from solvers.gpu.embedding.kernels.bitonic import THREADS
from solvers.gpu.embedding.kernels.gradients import Gradients
from solvers.gpu.embedding.kernels.long_runs import prepare_long_runs, update_long_runs
from solvers.gpu.embedding.kernels.optimizers import Optimizer
from solvers.gpu.embedding.kernels.pooling import sample_weight_gradients
from solvers.gpu.embedding.kernels.runs import list_runs
from solvers.gpu.embedding.kernels.short_runs import update_short_runs
from solvers.gpu.embedding.kernels.sort import rank_segments, sort_first_digit, sort_next_digit
from solvers.gpu.embedding.workspace import Workspace, capacity_for

MOST_INDICES = 2_000_000_000  # positions have 32 bits, and run a little past the last
_WIDEST_BLOCK = 512  # columns
_VECTORS_AT_ONCE = 1024  # that a program of four warps adds
_RESIDENT = 8  # such programs on a multiprocessor
_TERMS_PER_PROGRAM = 256  # below which they are not worth starting
_SHORT_PROGRAMS = 64  # warps wanted for each multiprocessor
_FEWEST_TURNS, _MOST_TURNS = 4, 16


class Update(NamedTuple):
    """How short runs are updated. With no lanes, every run is taken as a long one."""

    lanes: int = 0  # threads that share a row
    unroll: int = 1  # further gradients that each reads at once
    prefetch: int = 0  # turns that a warp looks ahead
    fixed_dim: int = 0  # compiled in, where all tables have it
    split: bool = True  # whether hot rows are summed in chunks

    def workspace(self, problem: mi.EmbeddingProblem, index_count: int) -> Workspace:
        return Workspace(problem, capacity_for(index_count), self.lanes > 0, self.split)


class Backward:
    def __init__(self, problem: mi.EmbeddingProblem, hardware: Hardware, update: Update) -> None:
        self._problem, self._hardware, self._update = problem, hardware, update
        self._constants = calls.Constants(problem)

    def launches(self, index_type: str, index_count: int = 0) -> list[Launch]:
        space = self._update.workspace(self._problem, index_count)
        return [
            *self._sort(space, index_type),
            *calls.address_launches(self._problem, space.addresses),
            *self._updates(space, capacity_for(index_count)),
        ]

    def _sort(self, space: Workspace, index_type: str) -> Iterator[Launch]:
        segments, warps = space.segments, THREADS.value // self._hardware.warp_size
        arguments = {
            "features": self._constants.features(),
            "batch": Divisor.of(self._problem.batch),
            "indices": Pointer(Slot.INDICES, 0, index_type),
            "offsets": Pointer(Slot.OFFSETS, 0, "int32"),
            "sample_weights": Pointer(Slot.SAMPLE_WEIGHTS, 0, "fp32") if self._problem.weighted else None,
            "unsorted": space.unsorted,
            "segments": segments,
            "counters": tuple(runs.size for runs in (space.short_runs, space.long_runs) if runs),
            "count": calls.COUNT,
            "pruned": Integer(space.pruned_key, wide=True),
            "short_runs": space.short_runs,
            "long_runs": space.long_runs,
        }
        result, source = space.terms
        for shift in space.shifts:
            turn = {**arguments, "source": source, "result": result, "shift": shift}
            yield Launch(sort_next_digit if shift else sort_first_digit, segments.tiles, turn, warps)
            yield Launch(rank_segments, segments.digits, {"segments": segments, "BLOCK": 2048}, warps=8)
            source, result = result, source
        last = {**arguments, "source": source, "result": result}
        yield Launch(list_runs, segments.tiles, last, warps=8, register_limit=48)

    def _updates(self, space: Workspace, capacity: int) -> Iterator[Launch]:
        problem, update, hardware = self._problem, self._update, self._hardware
        vector, grad_output = calls.vector_of(problem), Pointer(Slot.GRAD_OUTPUT, 0, problem.grad_dtype)
        columns = min(max(next_power_of_two(max(problem.dims)), 32), _WIDEST_BLOCK)
        decay_mode = problem.weight_decay_mode if problem.optimizer == "rowwise_adagrad" else "none"
        fixed = map(Fixed, (problem.optimizer, decay_mode, problem.rounds_stochastically))
        arguments = {
            "tables": self._constants.tables(space.addresses),
            "gradients": Gradients(grad_output, *space.sorted, Fixed(vector)),
            "chunks": space.chunks,
            "runs": space.long_runs,
            "lengths": space.long_lengths,
            "optimizer": Optimizer(calls.LR, calls.EPS, calls.WEIGHT_DECAY, calls.SEED, *fixed),
            "count": calls.COUNT,
            "half_span": next_power_of_two(capacity) // 2,
            "TERMS": _VECTORS_AT_ONCE * vector // columns,
            "COLUMNS": columns,
        }
        if space.unsorted:
            rows = 8 * vector
            dots = {
                "keys": space.unsorted[0],
                "places": space.unsorted[1],
                "grad_output": grad_output,
                "out": Pointer(Slot.OUT, 0, "fp32"),
                "ROWS": rows,
                "COLUMNS": min(columns, 64),
            }
            yield Launch(sample_weight_gradients, capacity // rows, arguments | dots)

        programs = min(capacity // _TERMS_PER_PROGRAM, _RESIDENT * hardware.multiprocessors)
        yield Launch(prepare_long_runs, programs, {**arguments, "RUNS": 128})
        yield Launch(update_long_runs, programs, arguments)

        if space.short_runs:
            rows, columns = hardware.warp_size // update.lanes, update.lanes * vector
            turns = capacity // (rows * _SHORT_PROGRAMS * hardware.multiprocessors)
            turns = min(max(turns, _FEWEST_TURNS), _MOST_TURNS)
            short = {
                "tables": self._constants.tables(space.addresses, update.fixed_dim),
                "runs": space.short_runs,
                "turns": turns,
                "ROWS": rows,
                "COLUMNS": columns,
                "PIECES": ceil_div(max(problem.dims), columns),
                "UNROLL": update.unroll,
                "PREFETCH": update.prefetch,
            }
            yield Launch(update_short_runs, ceil_div(capacity, rows * turns), arguments | short, warps=1)

    def plan(self, runtime: Any) -> mi.Plan:
        constants = runtime.upload(self._constants.values)

        @lru_cache(maxsize=32)
        def bound(index_size: int, capacity: int) -> list[BoundLaunch]:
            launches = self.launches(INDEX_TYPES[index_size], capacity)
            return [runtime.bind(launch, {}) for launch in launches]

        def run(
            weights: list[Any],
            indices: Any,
            offsets: Any,
            out: Any,
            workspace: Any,
            *,
            grad_output: Any,
            lr: float,
            eps: float,
            weight_decay: float,
            seed: int,
            state: Any = (),
            per_sample_weights: Any = None,
        ) -> None:
            count = indices.numel()
            if count > MOST_INDICES:
                raise mi.BadOperand(f"a backward call takes at most {MOST_INDICES:,} indices, not {count:,}")
            if count:
                arrays = (constants, workspace, indices, offsets, per_sample_weights, out, grad_output)
                launches = bound(indices.itemsize, capacity_for(count))
                runtime.submit(launches, (*arrays, *weights, *state, count, lr, eps, weight_decay, seed))

        kernels = {launch.kernel for dtype in INDEX_TYPES.values() for launch in self.launches(dtype)}
        return mi.Plan(run, list(kernels))

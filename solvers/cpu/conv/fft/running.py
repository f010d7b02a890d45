"""Runs a convolution through the FFT: batches of tiles, shared among threads in a fixed order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import miopen_py as mi
from miopen_py.internal import unpinned
from solvers.cpu.conv.fft import spectra
from solvers.cpu.conv.fft.planning import Tiles, spans_of, written_size
from solvers.cpu.conv.fft.spectra import Index, Transformer, carved, overlap
from solvers.cpu.conv.fft.spectra_epilogue import FINISH_IMAGE, Images
from solvers.cpu.jit.program import Program, Stage
from solvers.cpu.micro.blocks import Block
from solvers.cpu.micro.epilogue import slots_of
from solvers.cpu.micro.pack import scatter_routine
from solvers.cpu.runtime import aligned_empty
from solvers.cpu.sizing import ceil_div


class _Worker:
    """One thread's share of the workspace."""

    def __init__(self, tiles: Tiles, rank: int, memory: np.ndarray) -> None:
        self.tiles, self.rank = tiles, rank
        size = tiles.batch_bytes
        own, spare, self.first, self.second = (memory[i * size : (i + 1) * size] for i in range(4))
        self.transformer, self.rest = Transformer(tiles.sides, own, spare), memory[4 * size :]

    def batches(self, count: int) -> Iterator[tuple[slice, slice]]:
        """This thread's runs of groups, each with a run of `count` tiles."""
        t = self.tiles
        runs = ceil_div(count, t.tile_batch)
        for number in range(self.rank, ceil_div(t.problem.groups, t.group_batch) * runs, t.threads):
            group, tile = number // runs * t.group_batch, number % runs * t.tile_batch
            yield (
                slice(group, min(group + t.group_batch, t.problem.groups)),
                slice(tile, min(tile + t.tile_batch, count)),
            )

    def spectra(self, memory: np.ndarray, groups: int, rows: int, columns: int) -> np.ndarray:
        return spectra.spectra_in(memory, groups, self.tiles.sides, rows, columns, self.tiles.as_matrices)


class _Run:
    def __init__(self, tiles: Tiles) -> None:
        p = self._problem = tiles.problem
        self._tiles, self._ends = tiles, list(itertools.accumulate(tiles.parts, initial=0))
        spans, written = spans_of(p), written_size(p)
        if p.direction == "bwd":
            read, origin = p.out_size, [pad - span + 1 for pad, span in zip(p.pad, spans, strict=True)]
        else:
            read, origin = p.size, [-pad for pad in p.pad]
        corners = list(
            itertools.product(*(range(0, *along) for along in zip(written, tiles.steps, strict=True)))
        )
        self._reads = [
            overlap(list(map(sum, zip(c, origin, strict=True))), tiles.sides, read) for c in corners
        ]
        self._writes = [overlap(corner, tiles.steps, written) for corner in corners]
        self._taps: Index = (..., *(slice(0, *along) for along in zip(spans, p.dilation, strict=True)))

    def _split(self, workspace: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[_Worker]]:
        sums, weights, *own = (workspace[start:stop] for start, stop in itertools.pairwise(self._ends))
        return sums, weights, [_Worker(self._tiles, rank, memory) for rank, memory in enumerate(own)]

    def _images(self, tensor: np.ndarray) -> np.ndarray:
        """Indexed [image][group][channel][position...]."""
        planar = np.moveaxis(tensor, -1, 1) if self._problem.channels_last else tensor
        return planar.reshape(len(planar), self._problem.groups, -1, *planar.shape[2:])

    def _filters(self, w: np.ndarray) -> np.ndarray:
        """Indexed [k][group][c][tap...]."""
        planar = np.moveaxis(w, -1, 1) if self._problem.channels_last else w
        return planar.reshape(self._problem.groups, -1, *planar.shape[1:]).swapaxes(0, 1)

    def _transformed(
        self,
        worker: _Worker,
        images: np.ndarray,
        places: list[tuple[Index, Index]],
        batch: slice,
        memory: np.ndarray,
    ) -> np.ndarray:
        _, groups, channels, *_ = images.shape
        blank = worker.transformer.blank(batch.stop - batch.start, groups, channels)
        for number, tile in enumerate(blank, batch.start):
            image, position = divmod(number, len(places))
            in_tile, in_image = places[position]
            tile[in_tile] = images[image][in_image]
        result = worker.spectra(memory, groups, len(blank), channels)
        worker.transformer.forward(blank, result)
        return result


class DataRun(_Run):
    """Forward and backward data, which is a forward pass with the filters turned around."""

    def __init__(self, ctx: mi.Context, tiles: Tiles) -> None:
        super().__init__(tiles)
        self._epilogue = _epilogue(ctx, tiles.problem) if tiles.problem.fusion else None

    def plan(self) -> mi.Plan:
        kernels = self._epilogue.kernels if self._epilogue else ()
        return mi.Plan(
            self._run, kernels, self._prepare, self._run_prepared, prepared_bytes=self._tiles.parts[1]
        )

    def _run(
        self, x: np.ndarray, w: np.ndarray, out: np.ndarray, workspace: np.ndarray, **fused: Any
    ) -> None:
        _, prepared, workers = self._split(workspace)
        self._transform_filters(w, prepared, workers)
        self._run_prepared(x, prepared, out, workspace, **fused)

    def _prepare(self, w: np.ndarray) -> np.ndarray:
        _, weights, *own = self._tiles.parts
        prepared, *memories = (aligned_empty((nbytes,), np.dtype(np.uint8)) for nbytes in (weights, *own))
        self._transform_filters(w, prepared, [_Worker(self._tiles, *each) for each in enumerate(memories)])
        return prepared

    def _transform_filters(self, w: np.ndarray, prepared: np.ndarray, workers: list[_Worker]) -> None:
        t, filters = self._tiles, self._filters(w)
        is_backward = t.problem.direction == "bwd"
        filters = np.flip(filters, tuple(range(3, filters.ndim))) if is_backward else filters.swapaxes(0, 2)

        def work(worker: _Worker) -> None:
            weights = worker.spectra(prepared, t.problem.groups, t.channels, t.filters)
            for groups, channels in worker.batches(t.channels):
                part, result = filters[channels, groups], weights[groups, ..., channels, :]
                blank = worker.transformer.blank(*part.shape[:3])
                np.multiply(part, worker.transformer.scale, out=blank[self._taps], dtype=np.float32)
                worker.transformer.forward(blank, result)
                np.conjugate(result, out=result)

        _on_each(workers, work)

    def _run_prepared(
        self, x: np.ndarray, prepared: np.ndarray, out: np.ndarray, workspace: np.ndarray, **fused: Any
    ) -> None:
        t = self._tiles
        sums, _, workers = self._split(workspace)
        inputs = self._images(x)
        outputs = self._images(carved(sums, out.shape, np.float32) if self._epilogue else out)

        def work(worker: _Worker) -> None:
            weights = worker.spectra(prepared, t.problem.groups, t.channels, t.filters)
            for groups, batch in worker.batches(t.number):
                signals = self._transformed(worker, inputs[:, groups], self._reads, batch, worker.first)
                products = worker.spectra(worker.second, len(signals), signals.shape[-2], t.filters)
                spectra.multiply(signals, weights[groups], products)
                for number, tile in enumerate(worker.transformer.inverse(products), batch.start):
                    image, position = divmod(number, len(self._writes))
                    in_tile, in_image = self._writes[position]
                    outputs[image, groups][in_image] = tile[in_tile]

        _on_each(workers, work)
        if self._epilogue:
            self._epilogue(x, x, out, sums, **fused)


class GradientRun(_Run):
    """Backward weights. Each thread sums the products of its own tiles; those sums are added in order."""

    def __call__(self, dy: np.ndarray, x: np.ndarray, out: np.ndarray, workspace: np.ndarray) -> None:
        t = self._tiles
        _, memory, workers = self._split(workspace)
        sums = [
            worker.spectra(part, t.problem.groups, t.filters, t.channels)
            for worker, part in zip(workers, np.split(memory, len(workers)), strict=True)
        ]
        inputs, gradients, filters = self._images(x), self._images(dy), self._filters(out)

        def add_products(worker: _Worker) -> None:
            sums[worker.rank].fill(0)
            for groups, batch in worker.batches(t.number):
                right = self._transformed(worker, inputs[:, groups], self._reads, batch, worker.first)
                left = self._transformed(worker, gradients[:, groups], self._writes, batch, worker.second)
                left = np.conjugate(left, out=left).swapaxes(-1, -2)
                product = worker.spectra(worker.rest, len(left), t.filters, t.channels)
                depth = t.tile_batch if t.as_matrices else 1
                for first in range(0, left.shape[-1], depth):
                    tiles = slice(first, first + depth)
                    spectra.multiply(left[..., tiles], right[..., tiles, :], product)
                    sums[worker.rank][groups] += product

        def transform_back(worker: _Worker) -> None:
            for groups, rows in worker.batches(t.filters):
                total, *others = (partial[groups, ..., rows, :] for partial in sums)
                for other in others:
                    total += other
                total *= worker.transformer.scale
                filters[rows, groups] = worker.transformer.inverse(total)[self._taps]

        _on_each(workers, add_products)
        _on_each(workers, transform_back)


def _on_each(workers: list[_Worker], work: Callable[[_Worker], None]) -> None:
    def quietly(worker: _Worker) -> None:
        with np.errstate(all="ignore"):  # like the native kernels, pass infinities and NaNs on
            work(worker)

    first, *others = workers
    if not others:
        quietly(first)
        return
    with ThreadPoolExecutor(len(others)) as pool:
        with unpinned():
            running = pool.map(quietly, others)
        quietly(first)
        list(running)


def _epilogue(ctx: mi.Context, problem: mi.ConvProblem) -> Program:
    images, *shape = problem.operands[2].shape
    elements = math.prod(shape)
    # The block's channels are whatever is adjacent: with channels first, the pixels of one channel.
    run = shape[-1] if problem.channels_last else elements // shape[0]
    block = Block(1, elements // run, run, elements, run, 1, elements, run)
    scatter = scatter_routine(problem.dtype, problem.fusion, bias_by_pixel=not problem.channels_last)
    return Program(
        ctx.target.runtime,
        [Stage(FINISH_IMAGE, Images(block, scatter), images)],
        slots=slots_of(problem.fusion),
    )

"""A Winograd convolution's workspace and launches.

Magnitudes sampled from the operands scale them into fp16's range. The result is then judged, and if it
overflowed, or is too small beside the rounding of its points, a direct kernel computes it again.
"""

import math
from typing import NamedTuple

import miopen_py as mi
from solvers.gpu.conv.planning import limits
from solvers.gpu.conv.planning.copy_launches import clear_launch, copy_launch
from solvers.gpu.conv.planning.gemm_launches import gated, gemm_launch
from solvers.gpu.conv.planning.instance import Instance, Tile
from solvers.gpu.conv.planning.staging import REGION_ALIGNMENT, Copy
from solvers.gpu.conv.planning.views import Buffer, Conv, Sides, View, ceil_div, round_up, row_major_strides
from solvers.gpu.conv.winograd import matrices, passes
from solvers.gpu.conv.winograd.bands import Band, Geometry
from solvers.gpu.conv.winograd.passes import Magnitudes, Pass
from solvers.gpu.device.hardware import Hardware
from solvers.gpu.device.launch import Launch, Pointer
from solvers.gpu.device.program import Program

_HEADROOM = 4.0  # scaled images lie this far below 1, which leaves room for values 100,000 times as large
_DIRECT_TILES = {"fp16": Tile("gather", 64, 64, 64, 4, 4), "fp32": Tile("gather", 64, 64, 32, 4, 3)}


class Choice(NamedTuple):
    """What a config holds."""

    outputs: Sides
    cuts: Sides  # bands along the images and each axis
    instance: Instance


class _Regions:
    def __init__(self, buffer: Buffer) -> None:
        self._buffer, self.nbytes = buffer, 0

    def take(self, count: int, dtype: str) -> Pointer:
        start = self.nbytes
        self.nbytes += round_up(count * mi.ITEM_SIZES[dtype], REGION_ALIGNMENT)
        return Pointer(self._buffer, start, dtype)

    def place(self, view: View, copies: int = 1) -> View:
        start = self.take(copies * view.span, view.dtype)
        return view._replace(buffer=self._buffer, offset=start.offset)


class Schedule:
    def __init__(self, problem: mi.ConvProblem, choice: Choice, hardware: Hardware) -> None:
        self._problem, self._choice, self._hardware = problem, choice, hardware
        self._conv, self._geometry = Conv.of(problem), Geometry(problem, choice.outputs)
        self._scratch, self._prepared = _Regions(Buffer.WORKSPACE), _Regions(Buffer.PACKED_FILTERS)
        geometry, result, scratch = self._geometry, self._conv.result, self._scratch
        self._flag = scratch.take(1, "int32")
        self._peaks = scratch.take(result.outer, "int32")
        outer_table, c = scratch.take(result.outer, "fp32"), geometry.filter_channels
        if problem.direction == "wrw":
            self._terms = problem.n * math.prod(problem.out_size)
            channels = Magnitudes(scratch.take(c, "fp32"), True, _HEADROOM)
            dense = View.dense(Buffer.WORKSPACE, "fp32", problem.k, problem.filter, c)
            self._filters = scratch.place(dense, self._direct_split())
            dense = View.dense(Buffer.WORKSPACE, "fp32", problem.k, geometry.taps, c)
            self._filter_points = scratch.place(dense, geometry.points * choice.instance.split)
        else:
            self._terms = math.prod(problem.filter) * self._conv.source.channels
            table = self._prepared.take(max(c, problem.k), "fp32")
            channels = Magnitudes(table, problem.direction == "bwd", math.sqrt(self._terms))
            dense = View.dense(Buffer.WORKSPACE, problem.dtype, problem.k, problem.filter, c)
            self._filters = self._prepared.place(dense)
            dense = View.dense(Buffer.WORKSPACE, geometry.dtype, problem.k, geometry.taps, c)
            self._filter_points = self._by_tap(self._prepared.place(dense, geometry.points))
        self._magnitudes = (Magnitudes(outer_table, problem.direction == "wrw", _HEADROOM), channels)
        self.fixed_bytes = self.workspace + 2 * REGION_ALIGNMENT  # all but the band
        windows, tiles = geometry.band_bytes(geometry.largest_band(choice.cuts))
        self._offsets = (scratch.take(windows, "int8").offset, scratch.take(tiles, "int8").offset)

    @property
    def workspace(self) -> int:
        return self._scratch.nbytes + self._prepared.nbytes

    def program(self) -> Program:
        if self._problem.direction == "wrw":
            return Program(launches=tuple(self._weight_launches()))
        magnitudes = self._magnitudes[1]
        return Program(
            launches=tuple(self._data_launches()),
            pack_filters=(
                copy_launch(Copy(self._conv.w, self._filters), None),
                passes.sample_launch(self._filters, magnitudes),
                passes.to_points_launch(self._filter_pass(), magnitudes),
            ),
            filters_offset=self._scratch.nbytes,
            filters_bytes=self._prepared.nbytes,
        )

    def _data_launches(self) -> list[Launch]:
        conv, fusion, magnitudes = self._conv, self._problem.fusion, self._magnitudes
        launches = [passes.sample_launch(conv.source, magnitudes[0], self._peaks)]
        for band in self._geometry.bands(self._choice.cuts):
            windows, tiles = self._band_passes(band)
            inner = self._geometry.inner(band, self._offsets)
            w = self._by_tap(self._filter_points._replace(sizes=inner.w.sizes))
            launches += [
                passes.to_points_launch(windows, magnitudes[0]),
                gemm_launch(inner._replace(w=w), self._choice.instance, self._hardware, None, atomic=False),
                passes.from_points_launch(tiles, magnitudes, self._peaks, fusion),
            ]
        return [*launches, *self._guard(1)]

    def _weight_launches(self) -> list[Launch]:
        conv, (dy_magnitudes, x_magnitudes) = self._conv, self._magnitudes
        instance, sums = self._choice.instance, self._filter_points
        launches = [
            passes.sample_launch(conv.y, dy_magnitudes, self._peaks),
            passes.sample_launch(conv.x, x_magnitudes),
        ]
        # Bands add atomically, but one after another and each slice into its own sums, so in a fixed order.
        if adding := max(self._choice.cuts) > 1:
            launches.append(
                clear_launch(sums._replace(outer=sums.outer * self._geometry.points * instance.split))
            )
        for band in self._geometry.bands(self._choice.cuts):
            windows, tiles = self._band_passes(band)
            inner = self._geometry.inner(band, self._offsets)
            inner = inner._replace(w=inner.w._replace(dtype="fp32", offset=sums.offset))
            launches += [
                passes.to_points_launch(windows, x_magnitudes),
                passes.to_points_launch(tiles, dy_magnitudes),
                gemm_launch(inner, instance, self._hardware, None, atomic=adding),
            ]
        part, split = self._filter_pass(), self._direct_split()
        part = part._replace(tensor=part.tensor._replace(channels=conv.w.channels))
        return [
            *launches,
            passes.from_points_launch(part, self._magnitudes, self._peaks, None, instance.split),
            *self._guard(split),
            copy_launch(Copy(part.tensor, conv.w, slices=split), None, self._flag),
        ]

    def _guard(self, split: int) -> list[Launch]:
        problem, choice = self._problem, self._choice
        sides = tuple(side for side in choice.outputs if side > 1)
        least_peak = matrices.least_peak(problem, sides) * math.sqrt(self._terms)
        instance = Instance(
            _DIRECT_TILES[self._geometry.dtype], (), split, precision=choice.instance.precision
        )
        conv = self._conv._replace(w=self._filters)
        direct = gemm_launch(conv, instance, self._hardware, problem.fusion, atomic=False)
        return [
            passes.judge_launch(self._conv.result, self._magnitudes, self._peaks, self._flag, least_peak),
            gated(direct, self._flag, self._hardware),
        ]

    def _direct_split(self) -> int:
        problem, tile = self._problem, _DIRECT_TILES[self._geometry.dtype]
        tiles = (
            math.prod(problem.filter) * ceil_div(problem.k, tile.block_m) * ceil_div(problem.c, tile.block_n)
        )
        steps = ceil_div(self._terms, tile.block_k)
        return max(min(2 * self._hardware.multiprocessors // tiles, steps + 1), limits.least_split(problem))

    def _band_passes(self, band: Band) -> tuple[Pass, Pass]:
        """Those of its windows and of its tiles."""
        roles = ("y", "x") if self._problem.direction == "bwd" else ("x", "y")
        origins = ([span.window_origin for span in band], [span.tile_origin for span in band])
        points = self._geometry.at_a_point(band, self._offsets)
        windows, tiles = (
            self._pass(role, getattr(self._conv, role), tuple(origin), point, 1)
            for role, origin, point in zip(roles, origins, points, strict=True)
        )
        return windows, tiles

    def _filter_pass(self) -> Pass:
        origins = (0,) * len(self._choice.cuts)
        return self._pass("w", self._filters, origins, self._filter_points, self._choice.instance.split)

    def _pass(self, role: str, tensor: View, origins: Sides, point: View, slices: int) -> Pass:
        transforms = matrices.transforms(self._choice.outputs, self._problem.direction, role)
        return Pass(tensor, origins, point, slices * point.outer * point.plane * point.channels, transforms)

    @staticmethod
    def _by_tap(w: View) -> View:
        """With the taps outermost, so that the next point's follow them."""
        return w._replace(outer_stride=w.channels, strides=row_major_strides(w.sizes, w.outer * w.channels))

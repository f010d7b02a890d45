"""Depthwise layer, squeeze and excite, and 1x1 layer, with no pass over memory between them.

The depthwise kernel also sums its results, and the 1x1 layer applies the gate as it loads them.
"""

import itertools
import math
from collections.abc import Iterable
from functools import lru_cache

import miopen_py as mi
from miopen_py.internal import SIXTEEN_BITS, BottleneckProblem, ProjectionProblem, Term, View
from solvers.gpu.conv.kernels.epilogue import Epilogue
from solvers.gpu.conv.kernels.indexing import Divisor
from solvers.gpu.conv.planning import estimate, sliding
from solvers.gpu.conv.planning.sliding import Slide
from solvers.gpu.conv.planning.views import ceil_div, next_power_of_two, round_up
from solvers.gpu.device.launch import WORKSPACE, Integer, Launch, Pointer
from solvers.gpu.device.program import Program
from solvers.gpu.ops import projection
from solvers.gpu.ops.arguments import expression
from solvers.gpu.ops.base import OperationSolver
from solvers.gpu.ops.kernels.excitation import excite, squeeze
from solvers.gpu.ops.projection import Tile

_CHANNELS, _DEPTH = 128, 32  # of the small layers' tiles
_MOST_HIDDEN = 8192
_SMALL_LAYERS_SECONDS = 5e-6
_CACHE_OVER_MEMORY = 1.5  # in bandwidth


class GpuBottleneck(OperationSolver):
    problem_type = BottleneckProblem
    supports = frozenset({SIXTEEN_BITS})

    def IsApplicable(self, ctx: mi.Context, problem: BottleneckProblem) -> bool | mi.Refusal:
        if problem.expands or not 0 < problem.squeezed <= problem.hidden <= _MOST_HIDDEN:
            return mi.Refusal(f"needs squeeze and excite, no expansion, and up to {_MOST_HIDDEN} channels")
        depthwise, last = _layers(problem)
        if not sliding.slides(depthwise, ctx.target.hardware) or problem.n * problem.hidden >= 2**24:
            return mi.Refusal("its depthwise layer cannot slide")
        why = projection.refusal(last, ctx.target.hardware)
        return True if why is None else why

    def GetWti(self, ctx: mi.Context, problem: BottleneckProblem) -> float:
        hardware, (depthwise, last) = ctx.target.hardware, _layers(problem)
        # Each image reads both small layers from the cache.
        weights = 8 * problem.n * problem.hidden * problem.squeezed / _CACHE_OVER_MEMORY
        seconds = (
            sliding.seconds(depthwise, sliding.slides(depthwise, hardware)[0], hardware)
            + _SMALL_LAYERS_SECONDS
            + estimate.memory_seconds(weights, hardware)
            + projection.seconds(last, projection.tiles(last, hardware)[0], hardware)
        )
        return estimate.wti(problem, hardware, seconds)

    def GetConfigs(self, ctx: mi.Context, problem: BottleneckProblem) -> Iterable[mi.Config]:
        """The two large kernels are independent, so each varies with the other at its default."""
        hardware, (depthwise, last) = ctx.target.hardware, _layers(problem)
        slides, tiles = sliding.slides(depthwise, hardware), projection.tiles(last, hardware)
        pairs = [(slide, tiles[0]) for slide in slides] + [(slides[0], tile) for tile in tiles[1:]]
        return [slide._asdict() | tile._asdict() for slide, tile in pairs]

    def GetWorkspaceSize(self, ctx: mi.Context, problem: BottleneckProblem, config: mi.Config) -> int:
        return _regions(problem, _parts(config)[0])[-1]

    def program(self, ctx: mi.Context, problem: BottleneckProblem, config: mi.Config) -> Program:
        p, (slide, tile), (depthwise, last) = problem, _parts(config), _layers(problem)
        types = (p.dtype, p.dtype, "fp32", "fp32")
        hidden, gate, sums, shares = map(Pointer, [WORKSPACE] * 4, _regions(p, slide), types)
        weights, biases = (
            {name: Pointer("factors", 4 * at[i], "fp32") for name, at in p.places.items()} for i in (0, 1)
        )
        terms = dict(zip(p.STEPS, p.activations, strict=True))
        acts = {step: expression([term or Term("pasthru", (0,))], p.dtype) for step, term in terms.items()}
        (first,), blocks = acts["depthwise"], ceil_div(p.hidden, _CHANNELS)
        slid = sliding.sliding_launch(
            depthwise,
            slide,
            p.hidden,
            source=Pointer("x", 0, p.dtype),
            filters=weights["depthwise"],
            result=hidden,
            bias=biases["depthwise"],
            residual=None,
            epilogue=Epilogue(1.0, 1.0, first.function, first.parameters),
            partial_sums=sums,
        )
        pitch = Integer(round_up(p.squeezed, 8), 8)
        shared = {"shares": shares, "blocks": Divisor.of(blocks), "channels": Integer(p.hidden, 8)}
        shared |= {"CHANNELS": _CHANNELS, "DEPTH": _DEPTH}
        squeezing = {
            "partial_sums": sums,
            "weights": weights["squeeze"],
            "partials": _partials(p, slide),
            "squeezed": pitch,
            "scale": 1 / last.pixels,
        }
        exciting = {
            "first_bias": biases["squeeze"],
            "first_activation": acts["squeeze"],
            "weights": weights["excite"],
            "bias": biases["excite"],
            "activation": acts["excite"],
            "gate": gate,
            "squeezed": p.squeezed,
            "pitch": pitch,
            "BLOCKS": max(next_power_of_two(blocks), 16),
        }
        pointers = {"x0": hidden, "gate": gate, "bias": biases["project"]}
        return Program(
            launches=(
                slid,
                Launch(squeeze, p.n * blocks, shared | squeezing),
                Launch(excite, p.n * blocks, shared | exciting),
                projection.launch(last, tile, ctx.target.hardware, pointers),
            )
        )


@lru_cache(maxsize=256)
def _layers(p: BottleneckProblem) -> tuple[mi.ConvProblem, ProjectionProblem]:
    geometry = {name: getattr(p, name) for name in ("size", "filter", "stride", "dilation", "pad", "pad_end")}
    depthwise = mi.ConvProblem(n=p.n, c=p.c, k=p.c, groups=p.c, **geometry, dtype=p.dtype, layout="NHWC")
    pixels = math.prod(p.out_size)
    return depthwise.fuse(bias=True, activation="silu"), ProjectionProblem(
        n=p.n,
        pixels=pixels,
        widths=(p.c,),
        inputs=(View.dense((p.n * pixels, p.c), p.dtype),),
        k=p.k,
        gated=True,
        residual=p.residual,
        activation=p.activations[-1],
        dtype=p.dtype,
    )


def _parts(config: mi.Config) -> tuple[Slide, Tile]:
    return Slide(*[config[name] for name in Slide._fields]), Tile(*[config[name] for name in Tile._fields])


def _partials(p: BottleneckProblem, slide: Slide) -> int:
    return math.prod(sliding.counts(_layers(p)[0], slide)[:2])


def _regions(p: BottleneckProblem, slide: Slide) -> list[int]:
    """The workspace's offsets of the hidden images, gate, partial sums and shares, and then its size."""
    shares = ceil_div(p.hidden, _CHANNELS) * round_up(p.squeezed, 8)
    sizes = 2 * p.hidden * math.prod(p.out_size), 2 * p.hidden, 4 * p.hidden * _partials(p, slide), 4 * shares
    return list(itertools.accumulate((round_up(p.n * size, 256) for size in sizes), initial=0))

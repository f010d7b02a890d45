"""Networks that are not built in, to check the kernels on layers that the cost model was not fitted to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import miopen_py as mi

Layers = Iterator[mi.ConvProblem]


def _conv(c: int, k: int, side: int, filter: Any = 1, stride: int = 1, **others: Any) -> mi.ConvProblem:
    taps = filter if isinstance(filter, tuple) else (filter, filter)
    others.setdefault("pad", tuple(each // 2 for each in taps))
    return mi.ConvProblem(n=8, c=c, k=k, size=(side, side), filter=taps, stride=stride, **others)


def convnext() -> Layers:
    """ConvNeXt-T on 224x224 images, with its linear layers as 1x1 convolutions."""
    yield _conv(3, 96, 224, 4, 4, pad=0)
    for stage, blocks in enumerate((3, 3, 9, 3)):
        c, side = 96 << stage, 56 >> stage
        if stage:
            yield _conv(c // 2, c, 2 * side, 2, 2, pad=0)
        yield from [_conv(c, c, side, 7, groups=c), _conv(c, 4 * c, side), _conv(4 * c, c, side)] * blocks


def efficientnet() -> Layers:
    """EfficientNet-B0 on 224x224 images, with its squeeze-and-excite layers."""
    yield _conv(3, 32, 224, 3, 2)
    c, side = 32, 112
    # Each: filters, blocks, taps and stride.
    stages = [(16, 1, 3, 1), (24, 2, 3, 2), (40, 2, 5, 2), (80, 3, 3, 2), (112, 3, 5, 1), (192, 4, 5, 2)]
    for stage, (k, blocks, taps, stride) in enumerate([*stages, (320, 1, 3, 1)]):
        for block in range(blocks):
            inner = 6 * c if stage else c
            if stage:
                yield _conv(c, inner, side)
            yield (depthwise := _conv(inner, inner, side, taps, 1 if block else stride, groups=inner))
            side = depthwise.out_size[0]
            yield from (_conv(inner, c // 4, 1), _conv(c // 4, inner, 1), _conv(inner, k, side))
            c = k
    yield _conv(c, 1280, side)


def inception() -> Layers:
    """Inception-v3 on 299x299 images, without its auxiliary classifier."""

    def branch(c: int, side: int, *layers: tuple[int, Any], reduces: bool = False) -> Layers:
        """From the filters and taps of each layer. The last one `reduces` the size with a stride."""
        for index, (k, taps) in enumerate(layers, 1):
            is_strided = reduces and index == len(layers)
            yield _conv(c, k, side, taps, 2, pad=0) if is_strided else _conv(c, k, side, taps)
            c = k

    wide, tall = (1, 7), (7, 1)
    yield from (_conv(3, 32, 299, 3, 2, pad=0), _conv(32, 32, 149, 3, pad=0), _conv(32, 64, 147, 3))
    yield from (_conv(64, 80, 73), _conv(80, 192, 73, 3, pad=0))
    for c, pooled in ((192, 32), (256, 64), (288, 64)):
        yield from (_conv(c, 64, 35), _conv(c, pooled, 35))
        yield from branch(c, 35, (48, 1), (64, 5))
        yield from branch(c, 35, (64, 1), (96, 3), (96, 3))
    yield from branch(288, 35, (384, 3), reduces=True)
    yield from branch(288, 35, (64, 1), (96, 3), (96, 3), reduces=True)
    for k in (128, 160, 160, 192):
        yield from [_conv(768, 192, 17)] * 2
        yield from branch(768, 17, (k, 1), (k, wide), (192, tall))
        yield from branch(768, 17, (k, 1), (k, tall), (k, wide), (k, tall), (192, wide))
    yield from branch(768, 17, (192, 1), (320, 3), reduces=True)
    yield from branch(768, 17, (192, 1), (192, wide), (192, tall), (192, 3), reduces=True)
    for c in (1280, 2048):
        yield from (_conv(c, k, 8) for k in (320, 384, 192))
        yield from branch(c, 8, (448, 1), (384, 3))
        yield from [_conv(384, 384, 8, (1, 3)), _conv(384, 384, 8, (3, 1))] * 2


_NETWORKS = {network.__name__: network for network in (convnext, efficientnet, inception)}


def layers_of(workload: str) -> Mapping[Any, int]:
    """The distinct layers, with their counts, of one of these networks or of any other workload."""
    return (
        Counter(_NETWORKS[workload]()) if workload in _NETWORKS else dict(mi.load_workload(workload).items())
    )


def layers_as(workload: str, **changes: Any) -> list[tuple[mi.ConvProblem, int]]:
    """With their counts. Backward data leaves out the first layer, as no one needs the input's gradient."""
    layers = list(layers_of(workload).items())
    if changes.get("direction") == "bwd" and layers[0][1] == 1:
        del layers[0]
    return [(layer.replace(**changes), count) for layer, count in layers]

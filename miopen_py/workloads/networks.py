"""The forward convolutions of well-known networks, in running order, in fp32 and NCHW."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from miopen_py.problems.conv.problem import ConvProblem

DEFAULT_BATCH = 8

Layers = Iterator[ConvProblem]


def _conv(c: int, k: int, size: tuple[int, ...], filter: Any, stride: Any = 1, **others: Any) -> ConvProblem:
    """Padded to keep the size at stride 1, unless `pad` is given."""
    if "pad" not in others:
        others["pad"] = others.get("dilation", 1) * (filter // 2)
    return ConvProblem(n=DEFAULT_BATCH, c=c, k=k, size=size, filter=filter, stride=stride, **others)


def _bottlenecks(width: int, groups: int) -> Layers:
    yield _conv(3, 64, (224, 224), 7, 2)
    c = 64
    size: tuple[int, ...] = (56, 56)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        inner, k = width << stage, 256 << stage
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            spatial = _conv(inner, inner, size, 3, stride, groups=groups)
            yield from (_conv(c, inner, size, 1), spatial, _conv(inner, k, spatial.out_size, 1))
            if not block:
                yield _conv(c, k, size, 1, stride)
            c, size = k, spatial.out_size


def resnet50() -> Layers:
    """Version 1.5, which strides in the 3x3 layers, on 224x224 images."""
    return _bottlenecks(64, 1)


def resnext50() -> Layers:
    """32x4d, on 224x224 images."""
    return _bottlenecks(128, 32)


def mobilenetv2() -> Layers:
    """Width 1.0, on 224x224 images."""
    stem = _conv(3, 32, (224, 224), 3, 2)
    yield stem
    c, size = 32, stem.out_size
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for stage, (k, blocks, stride) in enumerate(stages):
        for block in range(blocks):
            inner = 6 * c if stage else c
            if stage:
                yield _conv(c, inner, size, 1)
            depthwise = _conv(inner, inner, size, 3, 1 if block else stride, groups=inner)
            c, size = k, depthwise.out_size
            yield from (depthwise, _conv(inner, k, size, 1))
    yield _conv(c, 1280, size, 1)


def vgg16() -> Layers:
    """On 224x224 images."""
    c = 3
    for stage, (k, layers) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]):
        for _ in range(layers):
            yield _conv(c, k, (224 >> stage,) * 2, 3)
            c = k


def unet() -> Layers:
    """The residual blocks and resampling of Stable Diffusion 1's U-Net, on 32x32 latents."""

    def block(c: int, k: int, side: int) -> Layers:
        yield from (_conv(c, k, (side, side), 3), _conv(k, k, (side, side), 3))
        if c != k:
            yield _conv(c, k, (side, side), 1)

    widths, side, c = (320, 640, 1280, 1280), 32, 320
    yield _conv(4, c, (side, side), 3)
    skips = [c]
    for level, k in enumerate(widths):
        for _ in range(2):
            yield from block(c, k, side)
            skips.append(c := k)
        if level < len(widths) - 1:
            yield _conv(c, c, (side, side), 3, 2)
            skips.append(c)
            side //= 2
    for _ in range(2):
        yield from block(c, c, side)
    for level, k in reversed(list(enumerate(widths))):
        for _ in range(3):
            yield from block(c + skips.pop(), k, side)
            c = k
        if level:
            side *= 2
            yield _conv(c, c, (side, side), 3)
    yield _conv(c, 4, (side, side), 3)


def resnet3d() -> Layers:
    """R3D-18, on clips of eight 112x112 frames."""
    stem = _conv(3, 64, (8, 112, 112), (3, 7, 7), (1, 2, 2), pad=(1, 3, 3))
    yield stem
    c, size = 64, stem.out_size
    for stage in range(4):
        k = 64 << stage
        first = _conv(c, k, size, 3, 2 if stage else 1)
        yield first
        if stage:
            yield _conv(c, k, size, 1, 2)
        c, size = k, first.out_size
        yield from [_conv(c, c, size, 3)] * 3


def audio() -> Layers:
    """The HiFi-GAN V1 vocoder, turning 32 mel frames into 8,192 samples."""
    c = 512
    size: tuple[int, ...] = (32,)
    yield _conv(80, c, size, 7)
    for rate in (8, 8, 2, 2):
        upsample = _conv(c, c // 2, size, 2 * rate, rate, pad=rate // 2, transposed=True)
        yield upsample
        c, size = c // 2, upsample.out_size
        for filter in (3, 7, 11):
            for dilation in (1, 3, 5):
                yield from (_conv(c, c, size, filter, dilation=dilation), _conv(c, c, size, filter))
    yield _conv(c, 1, size, 7)

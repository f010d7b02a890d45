"""The forward convolutions of image and video models at their usual sizes, in fp32 and NCHW."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from miopen_py.problems.conv.problem import ConvProblem
from miopen_py.workloads.networks import Layers

Size = tuple[int, ...]

_DECODER_WIDTHS = (512, 512, 256, 128)
_LATENT_CHANNELS = 16


def _same(c: int, k: int, size: Size, n: int = 1, stride: int = 1) -> ConvProblem:
    return ConvProblem(n=n, c=c, k=k, size=size, filter=3, stride=stride, pad=1)


def _replicated(c: int, k: int, size: Size) -> ConvProblem:
    """The model pads by repeating the edges, and so convolves a larger input with no padding."""
    return ConvProblem(n=1, c=c, k=k, size=tuple(side + 2 for side in size), filter=3)


def _decoder(conv: Callable[[int, int, Size], ConvProblem], sizes: list[Size]) -> Layers:
    """An autoencoder's: two residual blocks, then three at each size, with a convolution after upsampling."""
    c = _DECODER_WIDTHS[0]
    yield conv(_LATENT_CHANNELS, c, sizes[0])
    yield from [conv(c, c, sizes[0])] * 4
    for level, (k, size) in enumerate(zip(_DECODER_WIDTHS, sizes, strict=True)):
        if level:
            yield conv(c, c, size)
        for _ in range(3):
            yield from (conv(c, k, size), conv(k, k, size))
            if c != k:
                yield ConvProblem(n=1, c=c, k=k, size=size, filter=1)
            c = k
    yield conv(c, 3, sizes[-1])


def imagedecoder() -> Layers:
    """The decoder of FLUX and Stable Diffusion 3, making one 1024x1024 image."""
    return _decoder(_same, [(side, side) for side in (128, 256, 512, 1024)])


def videodecoder() -> Layers:
    """HunyuanVideo's causal decoder, making one tile of 17 frames of 256x256."""
    return _decoder(_replicated, [(5, 32, 32), (5, 64, 64), (9, 128, 128), (17, 256, 256)])


def unet3d() -> Layers:
    """A U-Net in nnU-Net's style, of 32 to 320 channels, on two volumes of 128 cubed with four classes."""
    conv, widths = partial(_same, n=2), (32, 64, 128, 256, 320, 320)
    sizes = [(128 >> level,) * 3 for level in range(len(widths))]
    yield from (conv(1, widths[0], sizes[0]), conv(widths[0], widths[0], sizes[0]))
    for level in range(1, len(widths)):
        yield conv(widths[level - 1], widths[level], sizes[level - 1], stride=2)
        yield conv(widths[level], widths[level], sizes[level])
    for level in reversed(range(len(widths) - 1)):
        k = widths[level]
        yield ConvProblem(
            n=2, c=widths[level + 1], k=k, size=sizes[level + 1], filter=2, stride=2, transposed=True
        )
        yield from (conv(2 * k, k, sizes[level]), conv(k, k, sizes[level]))
    yield ConvProblem(n=2, c=widths[0], k=4, size=sizes[0], filter=1)

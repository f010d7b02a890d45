"""Layers of few channels, such as patch embeddings, with each row of taps taken for channels.

Those lie side by side in the input and in the weights, so they fill whole words and are read in place.
"""

from __future__ import annotations

from solvers.cpu.conv.layer import Axis, Layer
from solvers.cpu.sizing import LINE


def with_taps_as_channels(layer: Layer) -> Layer:
    """Any layer that would not gain stays as it is."""
    *outer, w = layer.axes
    if w.taps == 1 or w.dilation > 1 or w.backward or w.pad or any(w.padding) or layer.channels >= LINE:
        return layer
    row, weights = Axis(w.out_size, w.out_size, w.in_stride * w.stride, w.out_stride), layer.weights
    are_apart = w.taps <= w.stride  # else staging repeats the input
    if layer.input.channel == weights.channel == 1 and w.in_stride == weights.tap == layer.channels:
        if not are_apart and layer.channels % layer.fold == 0:
            return layer
        return layer._replace(
            axes=(*outer, row),
            channels=layer.channels * w.taps,
            taps=layer.taps // w.taps,
            weights=weights._replace(tap=weights.tap * w.taps),
        )
    is_planar = w.in_stride == weights.tap == 1 and weights.channel == layer.taps
    if not (is_planar and are_apart and w.taps > layer.channels and outer[0] == Axis() and outer[1].is_plain):
        return layer
    # The planes become an axis of taps, inside the batch.
    after = next((index for index, axis in enumerate(outer) if not axis.is_plain), len(outer))
    planes = Axis(layer.channels, 1, layer.input.channel, 0, layer.channels)
    return layer._replace(
        axes=(*outer[1:after], planes, *outer[after:], row),
        channels=w.taps,
        taps=layer.taps // w.taps * layer.channels,
        input=layer.input._replace(channel=1),
        weights=weights._replace(channel=1, tap=w.taps),
    )

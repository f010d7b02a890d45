"""The built-in workloads, by name."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from miopen_py.contracts.listed import ListedProblem
from miopen_py.workloads.decoders import imagedecoder, unet3d, videodecoder
from miopen_py.workloads.networks import audio, mobilenetv2, resnet3d, resnet50, resnext50, unet, vgg16
from miopen_py.workloads.recommenders import dlrm


class Network(NamedTuple):
    layers: Callable[[], Iterable[ListedProblem]]
    direction: str | None = None  # unless the user gives one


_CONVOLUTIONAL = (
    resnet50,
    resnext50,
    mobilenetv2,
    vgg16,
    unet,
    resnet3d,
    audio,
    imagedecoder,
    videodecoder,
    unet3d,
)
NETWORKS = {
    **{layers.__name__: Network(layers) for layers in _CONVOLUTIONAL},
    "dlrm": Network(dlrm, "all"),  # the backward pass is most of an embedding's time
}


def named(name: object) -> Network | None:
    return NETWORKS.get(re.sub(r"[-_ ]", "", name.lower())) if isinstance(name, str) else None

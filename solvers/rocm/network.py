"""Evaluates the small Keras networks that MIOpen ships as JSON."""

from __future__ import annotations

import base64
from collections.abc import Callable
from typing import Any

import numpy as np

Operation = Callable[..., np.ndarray]


class Network:
    """Damaged content raises one of Python's own errors, here or in a call."""

    def __init__(self, model: dict[str, Any]) -> None:
        first, *layers = model["architecture"]["config"]["layers"]
        if first["class_name"] != "InputLayer":
            raise ValueError("its first layer is no InputLayer")
        self._input = first["name"]
        self._steps = [
            (
                layer["name"],
                _operation(layer, model["trainable_params"]),
                _sources(layer["inbound_nodes"][0]),
            )
            for layer in layers
        ]

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            values = {self._input: (output := inputs.astype(np.float32))}
            for name, operation, sources in self._steps:
                output = values[name] = operation(*[values[source] for source in sources])
        return output


def floats(pieces: list[str]) -> np.ndarray:
    return np.frombuffer(base64.b64decode("".join(pieces), validate=True), "<f4")


def _sources(node: Any) -> list[str]:
    """The names of a layer's inputs, as Keras 3 or Keras 2 writes them."""
    if isinstance(node, dict):
        return [argument["config"]["keras_history"][0] for argument in node["args"]]
    return [source[0] for source in node]


def _operation(layer: dict[str, Any], parameters: dict[str, Any]) -> Operation:
    kind = layer["class_name"]
    if kind == "ReLU":
        return lambda x: np.maximum(x, 0)
    if kind == "Add":
        return lambda first, *others: sum(others, first)
    if kind != "Dense" or layer.get("config", {}).get("activation", "linear") != "linear":
        raise ValueError(f"the layer {layer['name']} is not a plain Dense, ReLU or Add")
    bias = floats(parameters[layer["name"]]["bias"])
    weights = floats(parameters[layer["name"]]["weights"]).reshape(-1, len(bias))
    return lambda x: x @ weights + bias

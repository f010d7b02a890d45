"""TunaNet, the network with which MIOpen ranks solvers on a miss, run from the user's own model files."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import miopen_py as mi
from solvers.rocm import needs
from solvers.rocm.case import Case, case_of
from solvers.rocm.needs import Need
from solvers.rocm.network import Network

LARGEST_FILE = 64 << 20

_OLDEST = "gfx908"  # its model also serves every GPU that has none
_COMMON = (needs.TWO_D, needs.DEFAULT_LAYOUT, needs.FLOAT, needs.EQUAL_STRIDES)
_NEWER = (*_COMMON, Need("equal dilations", lambda case: len(set(case.dilation)) == 1))
_SQUARE = Need("a square filter", lambda case: len(set(case.filter)) == 1)
_NEEDS = {
    "gfx942": _NEWER,
    "gfx90a": _NEWER,
    _OLDEST: (*_COMMON, needs.UNGROUPED, _SQUARE, needs.EQUAL_PADS, needs.UNDILATED),
}
_LETTERS = {"fwd": "F", "bwd": "B", "wrw": "W"}
_DAMAGE = (OSError, ValueError, TypeError, AttributeError, LookupError, RecursionError, OverflowError)


class TunaNet(mi.Heuristic):
    name = "tunanet"

    def __init__(self, directory: Path, architecture: str) -> None:
        self._directory, self._architecture = directory, architecture

    def rank(self, ctx: mi.Context, problem: Any) -> list[mi.Suggestion] | mi.Refusal:
        if not isinstance(problem, mi.ConvProblem):
            return mi.Refusal("needs a convolution")
        case = case_of(ctx, problem)
        for need in _NEEDS[self._architecture]:
            if not need.holds(case):
                return need.refusal
        return self._model if isinstance(self._model, mi.Refusal) else self._model.rank(case)

    @cached_property
    def _model(self) -> _Model | mi.Refusal:
        try:
            model, metadata = map(_load, _files(self._directory, self._architecture))
            return _Model(model, metadata, self._architecture)
        except _DAMAGE as error:
            reason = f"its {self._architecture} files in {self._directory} cannot be used ({error!r:.200})"
            warnings.warn(f"TunaNet is left out: {reason}", mi.Warning, stacklevel=2)
            return mi.Refusal(reason)


class _Model:
    def __init__(self, model: Any, metadata: Any, architecture: str) -> None:
        self._network, self._oldest = Network(model), architecture == _OLDEST
        names, codes = metadata["conv_params_used_as_features"], metadata["encodings"]
        spread = metadata["stats"]["test" if architecture == "gfx942" else "overall"]["features"]
        self._mean, self._std = (
            np.array([float(spread[part][n]) for n in names]) for part in ("mean", "std")
        )
        self._types = {word: float(codes["Precision"][word]) for word in ("FP32", "FP16", "BF16")}
        self._directions = {name: float(codes["Direction"][letter]) for name, letter in _LETTERS.items()}
        self._layout = float(codes["Layout"]["NCHW"]) if self._oldest else 0.0
        by_position = {position: str(name) for name, position in codes["solver"].items()}
        self._solvers = [mi.Suggestion(by_position[at]) for at in range(metadata["num_solvers"])]
        scores = self._network(np.zeros(len(names)))
        if len(names) != (24 if self._oldest else 18) or not 0 < len(self._solvers) <= len(scores):
            raise ValueError("the metadata does not describe the network")

    def rank(self, case: Case) -> list[mi.Suggestion]:
        with np.errstate(all="ignore"):
            scaled = np.where(self._std == 0, 0, (self._features(case) - self._mean) / self._std)
        scores = self._network(scaled)[-len(self._solvers) :]
        return [self._solvers[position] for position in np.argsort(-scores, kind="stable")]

    def _features(self, case: Case) -> list[float]:
        x, y = case.x.sides, case.y.sides
        kind = [self._types[case.type], self._directions[case.direction], case.groups]
        if not self._oldest:
            return [
                case.c,
                *x,
                case.k,
                *y,
                *case.filter,
                *case.pad,
                *case.stride,
                *case.dilation,
                case.n,
                *kind,
            ]
        # This model was trained with a depth of 1 in every size, and in pad and stride too.
        sizes = [case.c, 1, *x, 1, *case.filter, case.k, 1, *y, case.n]
        return [*sizes, 1, *case.pad, 1, *case.stride, *case.dilation, self._layout, *kind]


def locate(gpu: str, given: Path | None, otherwise: Iterable[Path | None]) -> TunaNet | mi.Refusal:
    """Finds the files, which are read only at the first miss."""
    architecture = gpu if gpu in _NEEDS else _OLDEST
    if given is not None and not os.path.isdir(given):
        raise mi.BadSetting(f"tunanet must be the directory of MIOpen's .tn.model files, and {given} is none")
    for directory in filter(None, [given] if given else otherwise):
        if all(map(os.path.isfile, _files(directory, architecture))):
            return TunaNet(directory, architecture)
    names = " and ".join(file.name for file in _files(Path(), architecture))
    return mi.Refusal(f"{names} are not in {given or 'MIOPEN_SYSTEM_DB_PATH; give --tunanet DIR'}")


def _files(directory: Path, architecture: str) -> tuple[Path, Path]:
    return directory / f"{architecture}.tn.model", directory / f"{architecture}_metadata.tn.model"


def _load(path: Path) -> Any:
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(f"{path.name} is larger than {LARGEST_FILE} bytes")
    return json.loads(path.read_bytes())

"""TunaNet, the network with which MIOpen ranks solvers on a miss, run from the user's own model files."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

import miopen_py as mi
from miopen_py.internal import NOT_MODELLED, cached, reraise_interruption
from solvers.rocm import needs
from solvers.rocm.case import Case, case_of
from solvers.rocm.gpus import Gpu
from solvers.rocm.needs import Need
from solvers.rocm.network import Network

LARGEST_FILE = 64 << 20

_OLDEST = "gfx908"
_COMMON = (needs.TWO_D, needs.FLOAT, needs.EQUAL_STRIDES)
_NEWER = (*_COMMON, Need("equal dilations", lambda case: len(set(case.dilation)) == 1))
_SQUARE = Need("a square filter", lambda case: len(set(case.filter)) == 1)
_NEEDS = {
    "gfx942": _NEWER,
    "gfx90a": _NEWER,
    _OLDEST: (*_COMMON, needs.DEFAULT_LAYOUT, needs.UNGROUPED, _SQUARE, needs.EQUAL_PADS, needs.UNDILATED),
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

    @cached
    def _model(self) -> _Model | mi.Refusal:
        try:
            files = _files(self._directory, self._architecture)
            return _read(*files, self._architecture, *(file.stat().st_mtime_ns for file in files))
        except _DAMAGE as error:
            reraise_interruption(error)
            reason = f"its {self._architecture} files in {self._directory} cannot be used ({error!r:.200})"
            warnings.warn(f"TunaNet is left out: {reason}", mi.Warning, stacklevel=2)
            return mi.Refusal(reason)


class _Model:
    def __init__(self, model: Any, metadata: Any, architecture: str) -> None:
        names, codes = metadata["conv_params_used_as_features"], metadata["encodings"]
        self._oldest = architecture == _OLDEST
        if len(names) not in ((24,) if self._oldest else (18, 19)):
            raise ValueError(f"a network of {len(names)} inputs, as ROCm 7.14 brought, is {NOT_MODELLED}")
        self._network = Network(model)
        spread = metadata["stats"]["test" if architecture == "gfx942" else "overall"]["features"]
        self._mean, self._std = (
            np.array([float(spread[part][n]) for n in names]) for part in ("mean", "std")
        )
        self._types = {word: float(codes["Precision"][word]) for word in ("FP32", "FP16", "BF16")}
        self._directions = {name: float(codes["Direction"][letter]) for name, letter in _LETTERS.items()}
        # The networks of 18 inputs know NCHW alone, and are not told so.
        self._layouts = (
            {word: float(code) for word, code in codes["Layout"].items()} if len(names) > 18 else {}
        )
        by_position = {position: str(name) for name, position in codes["solver"].items()}
        self._solvers = [mi.Suggestion(by_position[at]) for at in range(metadata["num_solvers"])]
        scores = self._network(np.zeros(len(names)))
        if not 0 < len(self._solvers) <= len(scores):
            raise ValueError("the metadata does not describe the network")

    def rank(self, case: Case) -> list[mi.Suggestion] | mi.Refusal:
        layouts = needs.EITHER_LAYOUT if "NHWC" in self._layouts else needs.DEFAULT_LAYOUT
        if not layouts.holds(case):
            return layouts.refusal
        with np.errstate(all="ignore"):
            scaled = np.where(self._std == 0, 0, (self._features(case) - self._mean) / self._std)
        scores = self._network(scaled)[-len(self._solvers) :]
        return [self._solvers[position] for position in np.argsort(-scores, kind="stable")]

    def _features(self, case: Case) -> list[float]:
        x, y = case.x.sides, case.y.sides
        layout = [self._layouts["NCHW" if case.default_layout else "NHWC"]] if self._layouts else []
        kind = [*layout, self._types[case.type], self._directions[case.direction], case.groups]
        if not self._oldest:
            steps = [*case.pad, *case.stride, *case.dilation]
            return [case.c, *x, case.k, *y, *case.filter, *steps, case.n, *kind]
        # This model was trained with a depth of 1 in every size, and in pad and stride too.
        sizes = [case.c, 1, *x, 1, *case.filter, case.k, 1, *y, case.n]
        return [*sizes, 1, *case.pad, 1, *case.stride, *case.dilation, *kind]


def locate(gpu: Gpu, given: Path | None, otherwise: Iterable[Path | None]) -> TunaNet | mi.Refusal:
    """Finds the files, which are read only at the first miss."""
    if given is not None and not os.path.isdir(given):
        raise mi.BadSetting(f"tunanet must be the directory of MIOpen's .tn.model files, and {given} is none")
    release = gpu.release
    if (architecture := release.tunanet(gpu.architecture)) is None:
        return mi.Refusal(f"{release.name.label()} has none for {gpu.architecture}")
    if architecture not in release.readable_tunanets:
        return mi.Refusal(f"the {architecture} networks of ROCm 7.14 and later are {NOT_MODELLED}")
    for directory in filter(None, [given] if given else otherwise):
        if all(map(os.path.isfile, _files(directory, architecture))):
            return TunaNet(directory, architecture)
    names = " and ".join(file.name for file in _files(Path(), architecture))
    return mi.Refusal(f"{names} are not in {given or 'MIOPEN_SYSTEM_DB_PATH; give --tunanet DIR'}")


def _files(directory: Path, architecture: str) -> tuple[Path, Path]:
    return directory / f"{architecture}.tn.model", directory / f"{architecture}_metadata.tn.model"


@lru_cache(maxsize=4)  # each "what if" opens a target of its own
def _read(model: Path, metadata: Path, architecture: str, *changed_at: int) -> _Model:
    return _Model(_load(model), _load(metadata), architecture)


def _load(path: Path) -> Any:
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(f"{path.name} is larger than {LARGEST_FILE} bytes")
    return json.loads(path.read_bytes())

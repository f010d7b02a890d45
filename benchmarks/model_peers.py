"""A model's peers: eager PyTorch in both layouts, ONNX Runtime, OpenVINO and `torch.compile`."""

from __future__ import annotations

import copy
import hashlib
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import platformdirs
import torch

from benchmarks import model_zoo
from benchmarks.model_zoo import Forward, Inputs

Call = Callable[[], torch.Tensor]

EXPORTS = platformdirs.user_cache_path("miopen-py-benchmarks")


def eager(forward: Forward, inputs: Inputs) -> dict[str, Call]:
    """Where no filter has a channels-last form, there is only one layout."""
    has_layouts = any(parameter.ndim > 3 for parameter in forward.parameters())
    calls = {}
    for name, last in [("eager", False), ("eager NHWC", True)][: 1 + has_layouts]:
        twin, *given = (model_zoo.placed(v, inputs[0].dtype, last) for v in (copy.deepcopy(forward), *inputs))
        calls[name] = partial(twin, *given)
    return calls


def compiled(forward: Forward, inputs: Inputs) -> dict[str, Call]:
    fast = torch.compile(copy.deepcopy(forward), dynamic=False, options={"triton.cudagraphs": True})
    torch._inductor.config.freezing = True  # Dynamo reads it too, before any option applies

    def call() -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return fast(*inputs)

    return {"torch.compile": call}


def runtimes(name: str, wanted: Sequence[str], forward: Forward, inputs: Inputs) -> dict[str, Call]:
    """Each in fp32, with PyTorch's number of threads. None may report its use to its makers."""
    path, arrays = _exported(name, forward, inputs), [x.numpy() for x in inputs]
    return {
        title: make(path, arrays, torch.get_num_threads())
        for title, make in map(RUNTIMES.__getitem__, wanted)
    }


def _onnxruntime(path: Path, arrays: list[np.ndarray], threads: int) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {given.name: array for given, array in zip(session.get_inputs(), arrays, strict=True)}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def _openvino(path: Path, arrays: list[np.ndarray], threads: int) -> Call:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": threads > (os.cpu_count() or 1) // 2,  # else it would take fewer
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])


RUNTIMES = {"onnxruntime": ("ONNX Runtime", _onnxruntime), "openvino": ("OpenVINO", _openvino)}


def _exported(name: str, forward: Forward, inputs: Inputs) -> Path:
    described = (
        name,
        torch.__version__,
        [x.shape for x in inputs],
        str(forward),
        Path(model_zoo.__file__).read_text(),
    )
    path = EXPORTS / hashlib.sha256(repr(described).encode()).hexdigest()[:16] / "model.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{os.getpid()}.onnx")
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(forward, inputs, str(draft), opset_version=20, dynamo=False)
        draft.replace(path)
    return path

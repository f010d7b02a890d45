"""Invented files in MIOpen's formats, and the way to real ones that lie outside the repository."""

import base64
import json

import numpy as np
import pytest

import miopen_py as mi
from processes import ROOT

SHIPPED = ROOT.parent / "shared" / "data" / "miopen"

CONV = mi.ConvProblem(n=4, c=16, k=32, size=(20, 18), filter=3, pad=1)
FLAGS = "-n 4 -c 16 -H 20 -W 18 -k 32 -y 3 -x 3 -p 1 -q 1 -u 1 -v 1 -l 1 -j 1"
GEMM, WINOGRAD, NAIVE = "GemmFwdRest", "ConvBinWinogradRxSf3x2", "ConvDirectNaiveConvFwd"
_ALGORITHMS = {GEMM: "GEMM", WINOGRAD: "Winograd", NAIVE: "Direct"}


def shipped(name):
    if not (SHIPPED / name).exists():
        pytest.skip(f"needs MIOpen's {name} in {SHIPPED}")
    return SHIPPED / name


def gfx(target="gfx942", db=":memory:", *, system_db=None, heuristic=None, limit=None, **variables):
    """A handle whose environment is just these variables, named without their MIOPEN_."""
    environ = {f"MIOPEN_{name}": str(value) for name, value in variables.items()}
    return mi.Handle(
        target, db, system_db=system_db, heuristic=heuristic, workspace_limit=limit, environ=environ
    )


def record(problem, *entries):
    """A find-db line of (solver, ms[, workspace]) entries."""
    texts = [
        f"{solver}:{ms},{workspace[0] if workspace else 0},"
        f"miopenConvolutionFwdAlgo{_ALGORITHMS.get(solver, 'ImplicitGEMM')}"
        for solver, ms, *workspace in entries
    ]
    return f"{getattr(problem, 'key', problem)}={';'.join(texts)}\n"


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(lines))
    return path


def logged(flags=FLAGS, function="LogCmdConvolution", base="conv"):
    return f"MIOpen(HIP): Command [{function}] ./bin/MIOpenDriver {base} {flags} -m conv -g 1 -F 1 -t 1\n"


def write_tunanet(directory, architecture, solvers, inputs=18, deciding=0, keras=2):
    """A network that ranks `solvers` in order, or in reverse once input number `deciding` exceeds 100."""
    weights = np.zeros((inputs, 1 + len(solvers)), "<f4")
    weights[deciding, 1:] = np.arange(len(solvers))
    names = [f"input{at}" for at in range(inputs)]

    def encoded(values):
        text = base64.b64encode(values.tobytes()).decode()
        return [text[:10], text[10:]]

    def node(*sources):
        if keras == 2:
            return [[[name, 0, 0, {}] for name in sources]]
        return [{"args": [{"config": {"keras_history": [name, 0, 0]}} for name in sources]}]

    layers = [
        {"class_name": "InputLayer", "name": "in", "inbound_nodes": []},
        {"class_name": "Dense", "name": "dense", "inbound_nodes": node("in")},
        {"class_name": "Add", "name": "add", "inbound_nodes": node("dense", "dense")},
    ]
    parameters = {"dense": {"weights": encoded(weights), "bias": encoded(np.zeros(weights.shape[1], "<f4"))}}
    stats = {"features": {"mean": dict.fromkeys(names, 100), "std": dict.fromkeys(names, 2)}}
    metadata = {
        "num_solvers": len(solvers),
        "conv_params_used_as_features": names,
        "stats": {"test" if architecture == "gfx942" else "overall": stats},
        "encodings": {
            "Direction": {"F": 0, "B": 1, "W": 2},
            "Precision": {"FP32": 0, "FP16": 1, "BF16": 2},
            "Layout": {"NCHW": 0},
            "solver": {name: at for at, name in enumerate(solvers)},
        },
    }
    model = {"architecture": {"config": {"layers": layers}}, "trainable_params": parameters}
    write(directory / f"{architecture}.tn.model", json.dumps(model))
    write(directory / f"{architecture}_metadata.tn.model", json.dumps(metadata))

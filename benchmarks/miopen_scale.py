"""Time and peak memory of importing a large find-db and of diagnosing a large log, both invented here.

python -m benchmarks.miopen_scale import [RECORDS]
python -m benchmarks.miopen_scale commands|timestamps|verbose|training|warnings|json [MEGABYTES]
"""

from __future__ import annotations

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import miopen_py as mi

UNIQUE = 500

_SOLVERS = {
    "ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC": "ImplicitGEMM",
    "ConvBinWinogradRxSf2x3g1": "Winograd",
    "GemmFwdRest": "GEMM",
    "ConvDirectNaiveConvFwd": "Direct",
}
# Each gives what a log has for one call, from its number, the problem's command and its key.
LOGS: dict[str, Callable[[int, str, str], str]] = {
    "commands": lambda at, command, key: f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/{command}\n",
    "timestamps": lambda at, command, key: (
        f"[rank{at % 8}]: \x1b[32m{4000 + at % 8} MIOpen(HIP){at / 1000:9.3f}: "
        f"Command [LogCmdConvolution] ./bin/{command}\x1b[0m\n"
    ),
    "verbose": lambda at, command, key: (
        f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/{command}\n"
        f"MIOpen(HIP): Info2 [FindRecordUnsafe] Looking for key {key} "
        'in cache for file "gfx942130.HIP.fdb.txt"\n'
        "MIOpen(HIP): Info2 [SearchForAllSolutions] ConvAsm3x3U: Not applicable\n"
        f"MIOpen(HIP): Info2 [run] kernel_name = k{at}, global_work_dim = {{ 256, 1, 1 }}\n"
        f"MIOpen(HIP): Info [FindConvFwdAlgorithm] FW Chosen Algorithm: GemmFwdRest , 0, 0.{at}\n"
    ),
    "training": lambda at, command, key: (
        "".join(f"\r{step:3}%|\u2588\u2588  | {at}/9 [00:01<00:09, 3.1it/s]" for step in range(5))
        + f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/{command}\n"
        + f"step {at} loss 0.{at}\n" * 5
    ),
    "warnings": lambda at, command, key: (
        f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/{command}\n"
        + "MIOpen(HIP): Warning [IsEnoughWorkspace] [EvaluateInvokers] Solver <GemmFwdRest>, "
        f"workspace required: {at % 9973}, provided ptr: 0 size: 0\n"
        * 3
        + f"MIOpen(HIP): Error [EvaluateInvokers] /src/a.cpp:334: Invalid elapsed time, run {at}\n"
    ),
    "json": lambda at, command, key: (
        f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/{command}\n"
        '{"solution":"GemmFwdRest","solver_id":91,"phase":"execution","performance_configs":[{'
        f'"config_name":"Im2d2Col","exec_number":1,"time_executions_ms":[0.{at}1],"time_ms":0.{at}1,'
        '"time_std_ms":0,"number_of_transformations":0,"kernels":null}]}\n'
    ),
}


def write_find_db(path: Path, records: int) -> None:
    """Four entries to a record, with the keys in no order."""
    rng = random.Random(0)
    with path.open("w") as file:
        for number in rng.sample(range(records), records):
            c, k = 1 + number % 2000, 1 + number // 2000
            entries = ";".join(
                f"{name}:{rng.random():g},{rng.randrange(10**8)},miopenConvolutionFwdAlgo{algorithm}"
                for name, algorithm in _SOLVERS.items()
            )
            file.write(f"{c}-28-28-3x3-{k}-28-28-16-1x1-1x1-1x1-0-NCHW-FP32-F={entries}\n")


def write_log(path: Path, kind: str, nbytes: int) -> int:
    """Returns the number of calls."""
    problems = [mi.ConvProblem(n=16, c=8 + at, k=64, size=(28, 28), filter=3, pad=1) for at in range(UNIQUE)]
    described = [(mi.driver_command(problem), problem.key) for problem in problems]
    calls = 0
    with path.open("wb") as file:
        while file.tell() < nbytes:
            file.write("".join(LOGS[kind](at, *one) for at, one in enumerate(described, calls)).encode())
            calls += UNIQUE
    return calls


def measure(*arguments: object) -> Any:
    command = [sys.executable, "-m", "miopen_py", *map(str, arguments), "--json"]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    times = f"{time.perf_counter() - start:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU time)"
    print(f"{times}, {usage.ru_maxrss * 1024 / 1e6:.0f} MB at the peak")
    return json.loads(output)


def main(kind: str, size: str = "") -> None:
    with tempfile.TemporaryDirectory() as directory:
        if kind == "import":
            path, records = Path(directory, "gfx942130.HIP.fdb.txt"), int(size or 200_000)
            write_find_db(path, records)
            assert measure("db", "import", path, "--db", Path(directory, "find.db"))[0]["records"] == records
        else:
            calls = write_log(path := Path(directory, "train.log"), kind, int(size or 1000) * 10**6)
            picks = measure("doctor", path, "--target", "gfx1100", "--db", ":memory:")["layers"]
            assert (len(picks), sum(pick["count"] for pick in picks)) == (UNIQUE, calls)


if __name__ == "__main__":
    main(*sys.argv[1:])

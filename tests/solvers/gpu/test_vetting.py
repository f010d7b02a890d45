"""On a card that the tests have not run on, no kernel serves before a result of it has been checked."""

import math

import pytest

import gpu_miscompiles
import miopen_py as mi
from gpu_cards import CARDS
from miopen_py.internal import CopyProblem, View
from solvers.gpu.device import verdicts
from solvers.gpu.device.hardware import H100

LAYER = mi.ConvProblem(n=1, c=8, k=8, size=(4, 4), filter=1, dtype="fp16", layout="NHWC")


@pytest.fixture
def build(interpreter, tmp_path):
    return lambda *arguments: interpreter.submit(gpu_miscompiles.build, tmp_path, *arguments).result()


@pytest.fixture
def calls(interpreter, tmp_path):
    return lambda *arguments: interpreter.submit(gpu_miscompiles.calls, tmp_path, *arguments).result()


def test_only_a_tested_pair_of_card_and_triton_is_trusted(monkeypatch):
    monkeypatch.setattr(verdicts, "TRITON_RELEASE", (3, 6))
    assert verdicts.is_proven(H100) and not any(map(verdicts.is_proven, CARDS.values()))
    monkeypatch.setattr(verdicts, "TRITON_RELEASE", (3, 99))
    assert not verdicts.is_proven(H100)


def test_a_right_kernel_is_checked_once_for_all_sizes_and_processes(build):
    assert build("nothing", LAYER) == ([], True)
    assert build("nothing", LAYER.replace(size=(4, 5))) == ([], False)


def test_a_wrong_kernel_gives_way_to_the_next_solver(calls):
    (first_right, warnings), later = calls("gemm", LAYER, [False, False])
    assert first_right and warnings > 0 and later == (True, 0)


def test_a_fault_is_remembered_and_named(build):
    (message,), ran = build("gemm", LAYER, "GpuGemm1x1")
    assert ran and "GpuGemm1x1" in message and "wrong results on sm_80" in message
    assert build("gemm", LAYER, "GpuGemm1x1") == ([message], False)


def test_a_capture_only_puts_the_check_off(calls):
    captured, (right, warnings) = calls("gemm", LAYER, [True, False])
    assert captured == (False, 0) and right and warnings > 0


def test_huge_tables_are_checked_on_small_ones(build):
    problem = mi.EmbeddingProblem(tables=[(2**36, 8)], batch=2, bag_length=2)
    (message,), _ = build("pool_bags", problem, "GpuEmbeddingGeneral")
    assert "wrong results" in message


def test_a_result_that_is_rightly_infinite_is_no_fault(build):
    problem = CopyProblem(shape=(4,), source=View.dense((4,)), pad=[(1, 1)], value=-math.inf)
    assert build("nothing", problem) == ([], True)

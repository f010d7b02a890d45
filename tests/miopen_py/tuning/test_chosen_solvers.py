"""Tuning that is confined to named solvers, and solvers that are tried only on request."""

import attrs
import numpy as np
import pytest

import miopen_py as mi
import processes
import toys
from command_line import data, invoke
from miopen_py.handle import twin
from toys import Axpy, solver

Default = solver("Default", 0.9, ms=1)
Mine = solver(
    "Mine",
    configs=[{"ms": 5}, {"ms": 3}],
    IsApplicable=lambda self, ctx, problem: problem.length > 1 or mi.Refusal("too short"),
)


def tried(handle, problem):
    return {name for name, _ in handle.engine.store.trials(problem.key)}


def test_only_the_named_solver_is_measured_and_it_displaces_no_untried_pick():
    handle = toys.handle(Default, Mine)
    (result,) = mi.tune([Axpy(1), Axpy(2)], handle, solver="mine")
    assert (result.key, result.tuned.config, tried(handle, Axpy(2))) == ("axpy-2", {"ms": 3}, {"Mine"})
    assert mi.find_convolution(Axpy(2), handle).solver == "Default"
    assert mi.find_convolution(Axpy(2), handle, solver=Mine).config == {"ms": 3}
    assert mi.tune(Axpy(2), handle).measurements == 1


def test_a_certain_failure_starts_no_search():
    handle = toys.handle(Default, Mine)
    with pytest.raises(mi.BadSetting, match="did you mean Mine"):
        mi.tune(Axpy(), handle, solver="Mien")
    with pytest.raises(mi.NoSolution, match="too short"):
        mi.tune(Axpy(1), handle, solver=Mine)


def test_the_flag():
    key = mi.ConvProblem(n=1, c=8, k=8, size=(8, 8), filter=1).key
    (result,) = data("tune", key, "--solver", "CpuNaive")
    assert (result["tuned"]["solver"], result["measurements"]) == ("CpuNaive", 1)
    assert "did you mean CpuNaive" in invoke("tune", key, "--solver", "CpuNaiv", status=1).stderr


@pytest.mark.parametrize("address", ["127.0.0.1:878b", "127.0.0.1", "127.0.0.1:87860", "tpc://127.0.0.1:1"])
def test_a_malformed_schedulers_address_starts_no_client(address, monkeypatch):
    monkeypatch.setattr("distributed.Client", lambda *arguments, **keywords: pytest.fail("it did"))
    with pytest.raises(mi.Error, match=f"cannot reach the Dask scheduler {address}"):
        mi.tune(Axpy(), toys.handle(Default), scheduler=address)


def test_a_librarys_solver_is_tried_on_request_and_then_serves_every_handle():
    handle = toys.handle(Default, solver("Wrapper", ms=0.5, _library="json"))
    assert mi.tune(Axpy(), handle).problems[0].tuned.solver == "Default"
    assert mi.explain(Axpy(), handle).notes == []
    assert mi.tune(Axpy(), twin(handle, requested=frozenset(["Wrapper"]))).measurements == 1
    assert mi.find_convolution(Axpy(), handle).solver == "Wrapper"


def test_the_cpus_vendor_never_imports_torch():
    script = """
        import sys, miopen_py as mi, toys
        problem, handle = mi.ConvProblem(n=1, c=8, k=8, size=(8, 8), filter=1), mi.Handle(db=":memory:")
        toys.record(handle, problem, ("CpuVendor", 1.0))
        print(mi.find_convolution(problem, handle).source, "torch" in sys.modules)
    """
    assert processes.run(script).split() == ["wti", "False"]


@attrs.frozen
class Offset(Axpy):
    def _harder_samples(self, rng):
        x = rng.standard_normal(self.length, np.float32) + np.float32(1024)
        yield {"x": x, "y": np.full(self.length, -512, np.float32), "a": 0.5}


def test_a_kernel_that_rounds_carelessly_fails_on_the_harder_sample():
    def careless(self, ctx, problem, config):
        def run(x, y, out, workspace, a):
            y += np.float32(a) * x * np.float32(1 + 2e-6)

        return run

    handle = toys.handle(
        solver("Careless", 0.9, problem_type=Offset, GetSolution=careless),
        solver("Exact", 0.5, problem_type=Offset),
    )
    (result,) = mi.tune(Offset(), handle)
    assert result.tuned.solver == "Exact"
    assert [(f.outcome, "large mean" in f.detail) for f in result.failures] == [("wrong", True)]

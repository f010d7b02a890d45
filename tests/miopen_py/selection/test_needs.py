"""A solver never runs a problem with a feature that it has not declared, by whichever road it is reached."""

import attrs
import pytest

import miopen_py as mi
import toys
from miopen_py.testing import check_solver
from toys import Axpy, solver


@attrs.frozen
class Strided(Axpy):
    @property
    def needs(self):
        return frozenset({"stride", "pitch"})


PROBLEM = Strided()
Old = solver("Old", 0.9, ms=1, problem_type=Strided)
Partial = solver("Partial", 0.8, ms=2, problem_type=Strided, supports={"stride"})
Helper = solver("Helper", 0.7, ms=3, problem_type=Strided, supports=lambda self, problem: True)
New = solver("New", 0.1, ms=4, problem_type=Strided, supports={"stride", "pitch", "more"})


def test_a_miss_and_a_record_pass_over_it_with_a_reason():
    handle = toys.handle(Old, Partial, Helper, New)
    assert [one.solver for one in mi.get_solutions(PROBLEM, handle)] == ["New"]
    reasons = {one.solver: one.reason for one in mi.explain(PROBLEM, handle).candidates}
    assert "does not support pitch, stride" in reasons["Old"]
    assert reasons["Partial"].endswith("does not support pitch")
    toys.record(handle, PROBLEM, ("Old", 1.0), ("New", 4.0))
    assert [(one.solver, one.source) for one in mi.get_solutions(PROBLEM, handle)] == [("New", "find-db")]


def test_it_cannot_be_named_tuned_or_checked():
    handle = toys.handle(Old, New)
    with pytest.raises(mi.NoSolution, match="does not support pitch, stride"):
        mi.find_convolution(PROBLEM, handle, solver="Old")
    with pytest.raises(AssertionError, match="does not support pitch, stride"):
        check_solver(Old, PROBLEM, handle)
    (result,) = mi.tune(PROBLEM, handle)
    assert result.tuned.solver == "New"


def test_a_kernel_from_another_package_inherits_no_support():
    same_kernel = type("SameKernel", (New,), {"__module__": "elsewhere"})
    own_kernel = type("OwnKernel", (New,), {"__module__": "elsewhere", "GetSolution": Old.GetSolution})
    assert [one.solver for one in mi.get_solutions(PROBLEM, toys.handle(own_kernel, same_kernel))] == [
        "SameKernel"
    ]

import numpy as np
import pytest

import miopen_py as mi
from miopen_py.tuning import checker as checking

PROBLEM = mi.ConvProblem(n=4, c=2, k=16, size=(64, 64), filter=1)


@pytest.fixture(params=["whole", "sampled"])
def checker(request, monkeypatch):
    if request.param == "sampled":
        monkeypatch.setattr(checking, "WHOLE_REFERENCE_FLOPS", 0)
    return checking.Checker(mi.HostRuntime(), PROBLEM)


def kernel(checker, spoil=None):
    def call():
        x, w = checker.arguments()[0]
        before = checker.out.reshape(-1)[12345]
        checker.out[...] = np.einsum("nchw,kc->nkhw", x, w[:, :, 0, 0])
        if spoil is not None:
            checker.out.reshape(-1)[12345] = before if spoil == "unwritten" else 99

    return call


def test_one_unwritten_element_is_found_even_after_a_right_run(checker):
    assert "never written" in checker.check(kernel(checker, "unwritten"), "strict").fault
    verdict = checker.check(kernel(checker), "strict")
    assert (verdict.fault, 0 < verdict.error < 1e-6) == ("", True)
    assert "out[0, 3, 0, 57] is NaN" in checker.check(kernel(checker, "unwritten"), "strict").fault


def test_one_wrong_element_is_found_beside_a_right_kernel(checker):
    assert not checker.check(kernel(checker), "strict").fault
    assert "out[0, 3, 0, 57] has a relative error" in checker.check(kernel(checker, "wrong"), "strict").fault


def test_a_wrong_element_that_sampling_missed_is_exposed_by_the_next_kernel(monkeypatch):
    monkeypatch.setattr(checking, "WHOLE_REFERENCE_FLOPS", 0)
    checker = checking.Checker(mi.HostRuntime(), PROBLEM)
    assert not checker.check(kernel(checker, "wrong"), "strict").fault
    verdict = checker.check(kernel(checker), "strict")
    assert (verdict.fault, verdict.doubts_earlier) == ("", True)
    assert checker.check(kernel(checker, "wrong"), "strict").fault

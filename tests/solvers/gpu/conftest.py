import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

import miopen_py as mi


@pytest.fixture(autouse=True)
def skip_without_a_card(request):
    if request.node.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture
def card(skip_without_a_card):
    with mi.Handle("gpu", ":memory:") as handle:
        yield handle


@pytest.fixture(scope="module")
def interpreter():
    """A process in which Triton is imported with its interpreter on."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, os.putenv, ("TRITON_INTERPRET", "1")) as process:
        yield process

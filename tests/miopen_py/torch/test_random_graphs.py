"""No pass may change a result. RANDOM_GRAPHS=500 searches further."""

import copy
import os

import pytest
import torch

from miopen_py.torch import optimize
from random_graphs import RandomGraph
from torch_models import DEVICES

FIRST = int(os.environ.get("FIRST_GRAPH", 0))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(FIRST, FIRST + int(os.environ.get("RANDOM_GRAPHS", 6))))
@torch.no_grad()
def test_results_are_the_models_own(seed, device):
    model = RandomGraph(seed).to(device)
    fast, exact = optimize(model, accuracy="standard"), copy.deepcopy(model).double()
    layout = torch.channels_last if seed % 3 == 0 else torch.contiguous_format
    for shape in [(1, 8, 12, 12)] * 3 + [(1, 8, 21, 10)] * 2 + [(3, 8, 5, 9)]:
        x = torch.randn(shape, device=device).contiguous(memory_format=layout)
        for ours, theirs in zip(fast(x), exact(x.double()), strict=True):
            torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=5e-4 * theirs.abs().max() + 1e-6)
    assert fast.report().untraced == {}

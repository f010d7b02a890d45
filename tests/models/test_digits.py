"""A small network learns scikit-learn's handwritten digits as well through us as it does eagerly."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from miopen_py.inductor.backend import backend
from miopen_py.torch import optimize

TRAINING = 1280


def accuracy_after_training(wrap):
    torch.manual_seed(0)
    digits, order = load_digits(), torch.randperm(1797)
    images, labels = torch.tensor(digits.images).float()[order, None] / 16, torch.tensor(digits.target)[order]
    stages = [
        (nn.Conv2d(c, k, 3, stride, 1), nn.BatchNorm2d(k), nn.ReLU())
        for c, k, stride in ((1, 16, 1), (16, 32, 2))
    ]
    model = nn.Sequential(*(layer for stage in stages for layer in stage), nn.Conv2d(32, 10, 4), nn.Flatten())
    network, optimiser = wrap(model), torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(5):
        for batch in torch.randperm(TRAINING).split(64):
            optimiser.zero_grad()
            F.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimiser.step()
    with torch.no_grad():
        return float((network.eval()(images[TRAINING:]).argmax(1) == labels[TRAINING:]).float().mean())


@pytest.mark.filterwarnings("error::miopen_py.PerformanceWarning")
@pytest.mark.parametrize(
    "wrap", [optimize, lambda model: torch.compile(model, backend=backend)], ids=["optimize", "backend"]
)
def test_training_reaches_eagers_accuracy(wrap):
    ours, eager = accuracy_after_training(wrap), accuracy_after_training(lambda model: model)
    print(f"accuracy {ours:.3f}, eager's {eager:.3f}")
    assert eager > 0.96 and ours >= eager - 0.01

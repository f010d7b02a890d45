"""modules1.pt is `torch.save` of the first release's two modules. Never write it again."""

from pathlib import Path

import pytest
import torch


@pytest.fixture
def saved():
    return torch.load(Path(__file__).with_name("modules1.pt"), weights_only=False)


def test_an_optimised_model_gives_the_same_result(saved):
    with torch.no_grad():
        torch.testing.assert_close(saved["fast"](saved["x"]), saved["y"])
    assert all(layer.solver.startswith("Cpu") for layer in saved["fast"].report())


def test_embedding_tables_take_the_same_step(saved):
    saved["tables"](*saved["bags"]).sum().backward()
    torch.testing.assert_close(saved["tables"].state_dict(), saved["stepped"])

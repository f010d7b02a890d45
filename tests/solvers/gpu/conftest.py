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

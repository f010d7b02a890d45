"""The paths of release 7bcf1e4 lead to today's modules."""

import importlib

import pytest

from miopen_py.moved import _NOW_AT


@pytest.mark.parametrize("old", _NOW_AT)
def test_an_old_path_imports(old):
    assert importlib.import_module(old) is importlib.import_module(_NOW_AT[old])

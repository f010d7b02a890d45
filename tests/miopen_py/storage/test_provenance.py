"""Which edits make a solver's measurements stale."""

import sys

import pytest

import miopen_py as mi
import processes
import toys
from miopen_py.storage import provenance

KERNELS = "def scale(x, *, by=2):\n    return by * x\n\ndef unused():\n    return 1\n"
PLUGIN = """
import miopen_py as mi, their_kernels

TILES = [{"tile": 4}]

class Mine(mi.Solver):
    def IsApplicable(self, ctx, problem):
        return True  # always

    def GetConfigs(self, ctx, problem):
        return TILES

    def GetSolution(self, ctx, problem, config):
        return lambda x: their_kernels.scale(x)

class Other(Mine):
    def GetWti(self, ctx, problem):
        return 0.5
"""


@pytest.mark.parametrize(
    ("old", "new", "stale"),
    [
        ("by * x", "by + x", True),
        ("by=2", "by=3", True),
        ('"tile": 4', '"tile": 8', True),
        ("return True", "return problem.n > 1", True),
        ("# always", "# for ever", False),
        ("return 1", "return 2", False),
        ("0.5", "0.75", False),
    ],
)
def test_an_edit(old, new, stale, tmp_path, monkeypatch):
    def versions(directory, edit):
        directory.mkdir()
        (directory / "their_kernels.py").write_text(edit(KERNELS))
        (directory / "plugin.py").write_text(edit(PLUGIN))
        monkeypatch.syspath_prepend(directory)
        try:
            return provenance.versions(toys.ToyTarget(), mi.load_plugin(directory / "plugin.py")[0]())
        finally:
            del sys.modules["their_kernels"]

    before = versions(tmp_path / "before", str)
    assert (versions(tmp_path / "after", lambda text: text.replace(old, new)) != before) == stale


def test_digests_are_the_same_in_every_process_however_the_solver_was_used():
    script = """
        import sys, miopen_py as mi, toys
        from miopen_py.storage import provenance

        seen = {}
        remember = lambda self, ctx, problem: seen.setdefault(problem.length, True)
        cached = toys.solver("Cached", 1.0, IsApplicable=remember)
        mi.find_convolution(toys.Axpy(int(sys.argv[1])), toys.handle(cached))
        print(provenance.source_digest(cached))
    """
    assert processes.run(script, arguments=[3]) == processes.run(script, arguments=[4])

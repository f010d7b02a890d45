"""Slips in a solver class are named, and helpers are left alone."""

import warnings

import pytest

import miopen_py as mi
from miopen_py.testing import check_solver
from toys import solver


def hook(self, *arguments):
    return 1


@pytest.mark.parametrize(
    ("members", "meant"),
    [
        ({"GetWTI": hook}, "GetWti"),
        ({"get_wti": hook}, "GetWti"),
        ({"wti": 0.5}, "GetWti"),
        ({"GetWorkSpaceSize": hook}, "GetWorkspaceSize"),
        ({"GetWorkspace": hook}, "GetWorkspaceSize"),
        ({"GetConfig": hook}, "GetConfigs"),
        ({"IsValidPerformanceConfig": hook}, "IsValidConfig"),
        ({"isDynamic": hook}, "IsDynamic"),
        ({"problem_types": ()}, "problem_type"),
        ({"support": {"pad_end"}}, "supports"),
        ({"Supports": {"pad_end"}, "GetSolution": hook}, "supports"),
        ({"Name": "Mine"}, "name"),
        ({"target": "gfx1100"}, "use 'gpu'"),
        ({"target": "cuda"}, "use 'gpu'"),
        ({"target": "cpus"}, "mean 'cpu'"),
        ({"target": "abacus"}, "there are 'cpu', 'gpu'"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_a_near_miss_draws_a_warning_and_fails_check_solver(members, meant):
    slipping = type("Slipping", (solver("Base", 0.9),), members)
    with pytest.warns(mi.PluginWarning, match=f"Slipping.{next(iter(members))} .*{meant}"):
        mi.Registry([slipping])
    with pytest.raises(AssertionError, match=meant):
        check_solver(slipping)


def test_helpers_are_no_mistakes():
    class Template(solver("Base")):
        def GetWti(self, ctx, problem):
            return self.wti * self.get_config()

        def get_config(self):
            return 1

        def supported(self):
            return True

        def GetWidth(self):
            return 4

    class Filled(Template):
        wti, _get_traits = 0.5, None

    with warnings.catch_warnings(action="error"):
        assert len(mi.Registry([Filled]).solvers("toy")) == 1


def test_a_file_whose_solver_lacks_a_hook_by_a_slip_says_which(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import miopen_py as mi\nclass Mine(mi.Solver):\n"
        "    def IsAplicable(self, ctx, problem): ...\n    def GetSolution(self, ctx, problem, config): ...\n"
    )
    with pytest.warns(mi.PluginWarning) as raised:
        assert mi.load_plugin(tmp_path / "mine.py") == []
    assert "did you mean IsApplicable?" in str(raised[0].message)

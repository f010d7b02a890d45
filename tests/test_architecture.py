"""Imports go one way, and the heavy libraries load at first use."""

import ast
import subprocess
import sys

import pytest

import miopen_py as mi
from processes import ROOT, environment, run


def trees(package):
    files = sorted((ROOT / package).rglob("*.py"))
    assert files
    return [(file.relative_to(ROOT), ast.parse(file.read_text())) for file in files]


def imports(package):
    for file, tree in trees(package):
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from ((file, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("finddb", {"miopen_py", "solvers"}),
        ("miopen_py", {"solvers", "llvmlite", "triton"}),
        ("solvers", {"finddb"}),
    ],
)
def test_import_direction(package, forbidden):
    assert [(file, name) for file, name in imports(package) if name.split(".")[0] in forbidden] == []


LAYERS = """
    version moved errors system settings io problems+contracts
    registry+storage+engine+execution+selection+handle+api+miopen+workloads+tuning+dbtools
    diagnosis convolving internal graph testing torch+inductor cli
""".split()


def test_the_frameworks_parts_import_only_those_below_them():
    """As a module loads. Defaults, callbacks and annotations may look upward later."""
    height = {part: number for number, layer in enumerate(LAYERS) for part in layer.split("+")}
    upward = []
    for file, tree in trees("miopen_py"):
        for node in tree.body if not file.parts[1].startswith("__") else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith("miopen_py"):
                used = {f"{node.module}.{alias.name}".split(".")[1] for alias in node.names}
                own = height[file.parts[1].removesuffix(".py")]
                upward += [(str(file), part) for part in used if height[part] > own]
    assert upward == []


def test_solvers_use_public_names_only():
    used = [
        (file, name.partition(".")[2]) for file, name in imports("solvers") if name.startswith("miopen_py.")
    ]
    for file, tree in trees("solvers"):
        attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
        used += [
            (file, node.attr) for node in attributes if getattr(node.value, "id", None) in ("mi", "miopen_py")
        ]
    assert used
    assert [
        (file, name) for file, name in used if name not in mi.__all__ and name.split(".")[0] != "internal"
    ] == []


def test_importing_loads_nothing_heavy():
    loaded = run("import sys, miopen_py; print(*sys.modules)").split()
    assert not {"sqlalchemy", "ml_dtypes", "llvmlite", "torch", "triton", "solvers", "finddb"} & set(loaded)


def test_selecting_on_the_cpu_loads_no_other_family():
    script = """
        import sys, miopen_py as mi
        mi.find_convolution(mi.ConvProblem(n=1, c=8, k=8, size=(8, 8), filter=3))
        print(*sys.modules)
    """
    assert not {"sqlalchemy", "torch", "triton", "solvers.gpu"} & set(run(script).split())


@pytest.mark.parametrize("name", ["solvers", "finddb"])
def test_a_shadowing_file_is_named_and_never_run(name, tmp_path):
    (tmp_path / f"{name}.py").write_text("raise SystemExit('it ran')")
    command = [sys.executable, "-m", "miopen_py", "find", "resnet50"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.returncode == 1
    assert f"{tmp_path / name}.py hides" in done.stderr
    assert "Traceback" not in done.stderr

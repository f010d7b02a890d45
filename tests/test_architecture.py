"""Imports go one way, and the heavy libraries load at first use."""

import ast
import collections
import subprocess
import sys
from pathlib import Path

import pytest

import miopen_py as mi
from processes import ROOT, environment, run


def trees(package):
    files = sorted((ROOT / package).rglob("*.py"))
    assert files
    return [(file.relative_to(ROOT), ast.parse(file.read_bytes())) for file in files]


def imported(file, tree):
    """Every name that a file imports, in functions, for annotations and by `import_module` too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*file.parts[: -node.level], *filter(None, [node.module])] if node.level else [node.module]
            yield from (".".join([*base, alias.name]) for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            yield from (name.value for name in node.args[:1] if isinstance(name, ast.Constant))


def imports(package):
    return [(file, name) for file, tree in trees(package) for name in imported(file, tree)]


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


def cycles(files, edges):
    """The imports that lead from a folder back into it, among the folders and files beside it."""
    modules = {file.with_suffix("").parts for file in files}
    folders = {module[:depth] for module in modules for depth in range(1, len(module))}
    links = collections.defaultdict(dict)
    for file, name in edges:
        own, used = file.with_suffix("").parts, tuple(name.split("."))
        while used and used not in modules and used not in folders:
            used = used[:-1]
        used = (*used, "__init__") if used in folders else used
        if depth := next((i + 1 for i, (a, b) in enumerate(zip(own, used, strict=False)) if a != b), None):
            links[own[:depth]][used[:depth]] = f"{file.as_posix()} imports {name}"
    found = []
    for folder in sorted(folders):
        paths = collections.deque([(folder, [])])
        seen = set()
        while paths and folder not in seen:
            place, path = paths.popleft()
            for other, link in links[place].items():
                if other not in seen:
                    seen.add(other)
                    paths.append((other, [*path, link]))
                    found += [[*path, link]] * (other == folder)
    return found


@pytest.mark.parametrize("package", ["miopen_py", "solvers"])
def test_no_folders_import_each_other(package):
    assert cycles([file for file, _ in trees(package)], imports(package)) == []


@pytest.mark.parametrize(
    "back",
    [
        "def late():\n import top.a.inner.one",
        "if TYPE_CHECKING:\n from top.a import inner",
        "importlib.import_module('top.a.inner.one')",
        "from .inner.one import name",
    ],
)
def test_a_cycle_is_found_however_it_is_spelt(back):
    sources = {"a/inner/__init__": "", "a/inner/one": "import top.a.two", "a/two": "import top.a.three"}
    files = {Path("top", f"{name}.py"): text for name, text in (sources | {"a/three": back}).items()}
    edges = [(file, name) for file, text in files.items() for name in imported(file, ast.parse(text))]
    assert [len(cycle) for cycle in cycles(files, edges)] == [3]
    assert cycles(files, edges[:-1]) == []


def test_the_core_knows_no_type_of_problem():
    core = ("contracts", "registry", "selection", "storage", "engine.py")
    used = [(file, name) for file, name in imports("miopen_py") if file.parts[1] in core]
    assert [(file, name) for file, name in used if name.startswith("miopen_py.problems")] == []


def test_no_other_file_reaches_into_a_handle():
    private = {"_twins", "_worker", "_measuring", "_wrap"}
    assert [
        (file, ast.unparse(node))
        for file, tree in trees("miopen_py") + trees("solvers")
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self"
        if file.name != "handle.py"
    ] == []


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

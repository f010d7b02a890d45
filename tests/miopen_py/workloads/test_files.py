import warnings

import pytest
from xopen import xopen

import miopen_py as mi

A = mi.ConvProblem(n=2, c=8, k=16, size=(9, 9), filter=3, pad=1)
B = A.replace(layout="NHWC", groups=2, direction="wrw")
CLEAN = f"{A.key}\n{B.key}\n{A.key}\n"


@pytest.mark.parametrize(
    ("name", "unique", "calls", "giga_multiplies"),
    [
        ("resnet50", 23, 53, 4.09),
        ("ResNeXt-50", 24, 53, 4.23),
        ("mobilenet_v2", 30, 52, 0.3),
        ("vgg16", 9, 13, 15.35),
    ],
)
def test_networks_have_their_published_size(name, unique, calls, giga_multiplies):
    workload = mi.load_workload(name, batch=1)
    assert (len(workload), workload.counts.total()) == (unique, calls)
    assert (
        round(sum(problem.flops * count for problem, count in workload.items()) / 2e9, 2) == giga_multiplies
    )


@pytest.mark.parametrize(
    ("name", "first", "last", "calls"),
    [
        ("image-decoder", (1, 16, 128, 128), (1, 3, 1024, 1024), 35),
        ("video-decoder", (1, 16, 7, 34, 34), (1, 3, 17, 256, 256), 35),
        ("unet3d", (2, 1, 128, 128, 128), (2, 4, 128, 128, 128), 28),
    ],
)
def test_decoders_lead_from_their_input_to_their_output(name, first, last, calls):
    workload = mi.load_workload(name)
    layers = list(workload)
    assert (layers[0].x_shape, layers[-1].y_shape, workload.counts.total()) == (first, last, calls)


@pytest.mark.parametrize(("name", "rank"), [("unet", 2), ("resnet3d", 3), ("audio", 1), ("videodecoder", 3)])
def test_overrides_reach_every_problem(name, rank):
    workload = mi.load_workload(name, batch=3, dtype="bf16", layout="NHWC", direction="all")
    assert {(p.rank, p.n, p.dtype, p.layout) for p in workload} == {(rank, 3, "bf16", "NHWC")}
    assert workload.counts.total() == 3 * mi.load_workload(name).counts.total()


def test_saving_loses_nothing(tmp_path):
    problems = [
        A,
        A.replace(transposed=True, stride=2, output_pad=1),
        mi.ConvProblem(n=0, c=1, k=1, size=(5,), filter=2, constant_weights=True),
        A.fuse(bias=True, activation="elu", alpha=0.3),
        A.fuse(),
    ]
    mi.save_workload([*problems, A, problems[1]], tmp_path / "first")
    mi.save_workload(mi.load_workload(tmp_path / "first"), tmp_path / "second")
    loaded = mi.load_workload(str(tmp_path / "second"))
    assert loaded.items() == list(zip(problems, [2, 2, 1, 1, 1], strict=True))
    assert loaded == problems


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        *(
            CLEAN.replace("\n", ending).encode()
            for ending in ("\r\n", "\r", "\n\n \t\n", ",,\n", ";", " # note\n")
        ),
        CLEAN.lower().encode(),
        CLEAN.replace("-", "\N{EN DASH}").replace("x", "\N{MULTIPLICATION SIGN}").encode(),
        f'R\xe9seau 2, layers\nkey,count\n{A.key},2\n"{B.key}",1'.encode("latin-1"),
        f"      2 {A.key}\n      1 {B.key}".encode(),
        CLEAN.replace("\n", "=Solver:1.5,0,algorithm\n").encode(),
    ],
    ids=lambda content: repr(content[:6] + content[-8:]),
)
@pytest.mark.filterwarnings("error")
def test_a_file_as_people_save_it(content, tmp_path):
    (tmp_path / "keys").write_bytes(content)
    assert mi.load_workload(tmp_path / "keys").items() == [(A, 2), (B, 1)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no problem"),
        ("\0\1\2" * 50, "holds no problem"),
        (f"Layers\n{A.key[:-4]}", "line 2: .*not a find-db key"),
        (f"\n\n{A.key.replace('FP32', 'FP63')}", "line 3: .*dtype"),
        (f"1, {A.key}, 2", "unclear which number"),
        (f"{A.key},NaN", "must be an integer"),
        (f"{A.key},#DIV/0!", "#DIV/0! is no count"),
        (f"{A.key} 1.5", "must be an integer"),
        ('{"n": 1, "c": 1, "k": 1, "size": 4, "filter": 1, "strides": 2}', "unknown field 'strides'"),
        ('{"n": 1}', "field c is missing"),
        ('{"n": ' + "[" * 60_000, "not a JSON object"),
        ("x" * 70_000, "line 1: longer than"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_file_names_the_line_and_cause(content, message, tmp_path):
    (tmp_path / "keys").write_text(content)
    with pytest.raises(mi.BadProblem, match=message):
        mi.load_workload(tmp_path / "keys")


def test_stray_text_below_the_first_problem_is_reported(tmp_path):
    (tmp_path / "keys").write_text(f"{A.key}\nand the other one")
    with pytest.warns(mi.WorkloadWarning, match="line 2"):
        assert mi.load_workload(tmp_path / "keys") == [A]


@pytest.mark.parametrize(
    ("line", "count"),
    [
        (f"{A.key} 3E+00", 3),
        (f'{A.key},"1,000"', 1000),
        (f"| **{A.key}** | 2 |", 2),
        (f"\x1b[1m`{A.key}`\x1b[0m", 1),
        ('{"N": 2.0, "c": "8", "k": 16, "size": [9, 9.0], "filter": 3, "pad": 1, "layout": " NCHW ",},', 1),
    ],
)
def test_numbers_and_markup_as_people_type_them(line, count):
    assert mi.load_workload(line).items() == [(A, count)]


def test_saving_expands_the_home_directory_as_loading_does(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    mi.save_workload(A, "~/layers.txt")
    assert mi.load_workload("~/layers.txt") == mi.load_workload(tmp_path / "layers.txt") == [A]


@pytest.mark.parametrize("stranger", ["resnet50", None])
def test_only_problems_are_saved(tmp_path, stranger):
    with pytest.raises(mi.BadProblem, match=f"not {stranger!r}"):
        mi.save_workload(stranger, tmp_path / "layers.txt")


@pytest.mark.parametrize(
    "title", ["\x1b[36m(pid=7)\x1b[0m", "\N{ROCKET}" * 30, "-" * 99, "\u5377\u79ef", "a\0b"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_no_title_hides_the_encoding(title, encoding, tmp_path):
    (tmp_path / "keys").write_bytes(f"Title {title}\n{CLEAN}".encode(encoding) + b"\xdc")
    with warnings.catch_warnings(action="ignore"):
        assert mi.load_workload(tmp_path / "keys").items() == [(A, 2), (B, 1)]


def test_content_decides_how_a_file_is_unpacked(tmp_path):
    with xopen(tmp_path / "keys.zst", "w") as file:
        file.write(CLEAN)
    (tmp_path / "keys.zst").rename(tmp_path / "packed.txt")
    (tmp_path / "plain.gz").write_text(CLEAN)
    assert mi.load_workload(tmp_path / "packed.txt") == mi.load_workload(tmp_path / "plain.gz") == [A, B]

import bz2
import gzip
import io
import json
import lzma
import warnings
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import miopen_py as mi
from command_line import data, invoke
from miopen_files import CONV, FLAGS, logged, write

CALL, FIND = logged(), logged(function="LogCmdFindConvolution")
OTHER = CALL.replace("-n 4", "-n 5")
COMMAND = f"MIOpenDriver conv {FLAGS} -F 1"


@pytest.fixture
def load(tmp_path):
    return lambda *lines: mi.load_workload(write(tmp_path / "train.log", *lines))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "line",
    [
        *(
            prefix + CALL
            for prefix in ("3: ", "[rank3]:", "[1,3]<stderr>:", "4711 ", "node2 4711 ", "INFO - ")
        ),
        *(
            CALL.replace("(HIP):", stamp)
            for stamp in (":", "(HIP)4021.330:", "(OpenCL)   0.1 (2031-01-02T03:04Z):")
        ),
        f"\x1b[36m(Worker pid=7)\x1b[0m {CALL.strip()}\x1b[0m\n",
        f"\r 10%|\u2588 | 1/9 [00:01<?, ?it/s]\r 20%|\u2588\u2588| 2/9{CALL}",
        CALL.replace("./bin/MIOpenDriver", "MIOpenDriver.exe").replace("\n", "\r\n"),
        json.dumps({"log": CALL, "stream": "stderr"}) + "\n",
        f"me@box:/opt# MIOPEN_FIND_MODE=1 /opt/rocm/bin/{COMMAND} 2>&1 | tee -a out.txt\n",
        f"I ran `{COMMAND}` twice.\n",
        f"**{COMMAND}**\n".replace("-", "\N{EN DASH}"),
        f'"./bin/{COMMAND}"  # -n 7 is faster\n',
        f"{COMMAND.split()}\n",
        f"  512  ./bin/{COMMAND}\n",
        "./" + COMMAND.replace(" -H", " \\\n> -H").replace(" -F", " \\\r\n    -F") + "\n",
        f"$ ./bin/{COMMAND}\n{COMMAND.replace('Driver', 'Driver:')}\n",
        f"./bin/{COMMAND} {COMMAND}\n",
        f"conv {FLAGS} -F 1\n",
        f"$DRIVER conv {FLAGS} -F 1\n",
    ],
    ids=lambda line: ascii(line[:24]),
)
def test_a_call_as_it_comes(line, load):
    assert load(line).items() == [(CONV, 1)]
    assert load("Epoch 1\n", line, "{'loss': 0.5}\n{\nmake MIOpenDriver\n", line, line).items() == [(CONV, 3)]


def test_counts(load):
    assert load(FIND, CALL, CALL, OTHER, FIND, CALL).items() == [(CONV, 3), (CONV.replace(n=5), 1)]
    assert load(FIND).counts[CONV] == 1
    assert load(f"{7:7} {CALL}".replace(" ", "\N{NO-BREAK SPACE}", 7) * 2).counts[CONV] == 14
    assert load(f"{212:7} {CALL}", f"{30:7} 4711 {CALL}", f"5 ./bin/{COMMAND}\n").counts[CONV] == 247
    assert load(CALL.strip() + CALL, f"{COMMAND}; {COMMAND} && ./{COMMAND}\n").counts[CONV] == 5


def test_a_key_that_miopen_mentions_is_a_problem_but_no_call(load):
    def mention(problem):
        return f'MIOpen(HIP): Info2 [FindRecordUnsafe] Looking for key {problem.key} in cache for file "x"\n'

    lines = [CALL, mention(CONV), mention(CONV.replace(n=9)), mention(CONV.replace(n=9))]
    assert load(*lines).items() == [(CONV, 1), (CONV.replace(n=9), 1)]


def test_damaged_lines_are_reported_and_the_rest_is_used(load):
    norm = "MIOpen(HIP): Command [LogCmdBNorm] ./bin/MIOpenDriver bnorm -n 4 --forw 1\n"
    lines = [
        "a\rb\n",
        CALL[:70] + "\n",
        "x" * 900_000 + "\n",
        norm,
        CALL[:70] + OTHER,
        CALL.replace("-n 4", "-n 0"),
    ]
    with pytest.warns(mi.WorkloadWarning) as caught:
        workload = load(*lines)
    assert workload == [CONV.replace(n=5)]
    assert [str(w.message).split("train.log, ")[1][:6] for w in caught] == [
        "line 2",
        "line 3",
        "line 5",
        "line 6",
    ]
    assert workload.skips.counts == {"damaged line": 3, "overlong line": 1, "other operator": 1}


def test_endless_damage_gives_few_warnings(load):
    with pytest.warns(mi.WorkloadWarning) as caught:
        load(CALL, f"{COMMAND} -n\n" * 500)
    assert len(caught) == 101
    assert "damaged line (500)" in str(caught[-1].message)


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("train.log", content)
    return buffer.getvalue()


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, zipped])
def test_a_compressed_log(pack, tmp_path):
    packed = pack((CALL * 3000).encode("utf-16"))
    (tmp_path / "log").write_bytes(packed)
    assert mi.load_workload(tmp_path / "log").items() == [(CONV, 3000)]
    assert data("find", "-", "--target", "gfx942", input=packed)[0]["count"] == 3000
    assert "cannot read" in invoke("find", "-", input=packed[:30], status=1).stderr


def test_a_truncated_archive_gives_what_it_has(tmp_path):
    (tmp_path / "log").write_bytes(gzip.compress((CALL * 3000).encode())[:-200])
    with pytest.warns(mi.WorkloadWarning, match="nothing after it"):
        (count,) = mi.load_workload(tmp_path / "log").counts.values()
    assert 2000 < count < 3000


def test_an_input_with_no_line_end_is_given_up(monkeypatch):
    monkeypatch.setattr("miopen_py.io.reading.LONGEST_SKIPPED_LINE", 10**6)
    with pytest.raises(mi.BadProblem, match="has no end"):
        mi.load_workload("/dev/zero")


def test_the_json_of_find_is_a_workload():
    text = invoke("find", "resnet50", "--target", "gfx942", "--json").stdout
    for content in (text, json.dumps(json.loads(text))):
        assert data("find", "-", "--target", "gfx942", input=content) == json.loads(text)


WORDS = [
    *CALL.split(" "),
    *(
        "\n",
        "\r",
        "\\\n",
        "{",
        "}",
        '"key":',
        "[",
        "|",
        "-1",
        "0",
        "9" * 12,
        "-_",
        "-Y",
        "trans",
        "CBAInfer",
        "\x1b[",
    ),
    *(
        CONV.key,
        "FW Chosen Algorithm: 7 , 1, 1e99",
        "Raw device name: gfx9",
        "Backward Convolution FAILED",
        "\0",
    ),
]


@given(st.lists(st.tuples(st.integers(0, 80), st.integers(0, 2), st.sampled_from(WORDS)), max_size=8))
def test_a_mangled_log_gives_problems_or_our_error(edits):
    words = (CALL * 2).split(" ")
    for at, dropped, word in edits:
        words[at : at + dropped] = [word]
    with warnings.catch_warnings(action="ignore", category=mi.WorkloadWarning):
        try:
            workload = mi.load_workload(" ".join(words))
        except mi.BadProblem as error:
            assert "holds no problem" in str(error)
        else:
            assert all(mi.ConvProblem.from_key(problem.key).key == problem.key for problem in workload)

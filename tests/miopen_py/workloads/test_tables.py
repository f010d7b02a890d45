import itertools
import json
import time

import pytest

import miopen_py as mi
from miopen_files import logged

A = mi.ConvProblem(n=2, c=8, k=16, size=(9, 7), filter=3, pad=1)
B = mi.ConvProblem(n=4, c=8, k=1024, size=(5, 5), filter=1, stride=2)
COMMAND = "MIOpenDriver conv -n {0.n} -c 8 -H {0.size[0]} -W {0.size[1]} -k {0.k} -y {0.filter[0]} -x {0.filter[1]} -p {0.pad[0]} -q {0.pad[1]} -u {0.stride[0]} -v {0.stride[1]} -F 1"  # noqa: E501
RUN_A, RUN_B = COMMAND.format(A), COMMAND.format(B)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def load(tmp_path):
    def load(*lines):
        (tmp_path / "layers").write_text("\n".join(lines))
        return mi.load_workload(tmp_path / "layers").items()

    return load


@pytest.mark.parametrize(
    "text",
    [
        "n,c,k,size,filter,pad,stride,count\n2,8,16,9x7,3,1,,30\n4,8,1024,5,1,,2,",
        ',n,c,k,size,filter,pad,stride,count\n0,2,8,16,"(9, 7)",3,1.0,1,30.0\n1,4,8,1024,"[5, 5]",1,,2,1.0',
        "Layers, v2\n\nName;Batch Size;In-Channels;out_channels;H;W;Kernel;Padding;Stride;Calls\n"
        "conv 1;2;8;16;9;7;3;1;1;30,0\n;;;\nconv 2;4;8;1 024;5;5;1;0;2;1",
        "N\tC\tH\tW\tK\tR\tS\tpad_h\tpad_w\tstride\tcount\n2\t8\t9\t7\t16\t3\t3\t1\t1\t\t30\n4\t8\t5\t5\t1,024\t1\t1\t\t\t2",
        "| n | c | k | size | filter | pad | stride | count |\n|:--|--:|--|--|--|--|--|--|\n"
        "| 2 | 8 | 16 | 9 x 7 | 3x3 | 1 | 1 | **30** |\n| 4 | 8 | 1024 | 5 | 1 | 0 | 2 | 1 |",
        "   n  c     k    size  filter  pad  stride  count\n"
        "0  2  8    16  (9, 7)       3    1       1     30\n"
        "1  4  8  1024  (5, 5)       1    0       2      1",
        "# n,c,k,size,filter,pad,stride,count\n2,8,16,(9, 7),3,1,1,30\n#1,1,1,1,1\n4,8,1024,5,1,0,2,1",
        f'note,key,count\n"two\nlines, 7",{A.key},30\n"5"" disk",{B.key},1',
        f'command,count\n"{RUN_A}",30\n{RUN_B},',
        f"Count\tCommand\ttime (ms)\n30\t./bin/{RUN_A}\t0.5\n1\t{RUN_B}\t7",
        f"layer,problem,calls\n42,{A.key},30\n43,{RUN_B},1",
        f"30,{RUN_A}\n{RUN_B};1",
        f"{RUN_A} 30\n     2\t./{RUN_B}",
        f"conv 17,{A.key},30\nnorm-1 Layer 3 {B.key}",
        f"1. {A.key} x 30\n2) {B.key}",
        f"name,key\n7,{A.key}\n{A.key},29\nlayer,key\n42,{B.key}",
    ],
    ids=lambda text: text[:20],
)
def test_a_table_as_people_and_programs_write_it(text, load):
    assert load(text) == [(A, 30), (B, 1)]


def test_a_count_may_follow_a_commands_last_word(load):
    assert load(f"{RUN_A} -m conv 3", f"//{RUN_B}", f"{RUN_A} 20", RUN_A) == [(A, 24)]


def test_forms_may_be_mixed_in_any_order(load):
    fields = {"n": 2, "c": 8, "k": 16, "size": [9, 7], "filter": 3, "pad": 1}
    forms = [
        A.key.upper(),
        json.dumps(fields),
        json.dumps(fields, indent=1),
        f"{RUN_A}\n{RUN_A.replace('-n 2', '-n 3')}",
        f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/{RUN_A}",
        "n,c,k,size,filter,pad\n2,8,16,9x7,3,1",
        f"layer,key\n42,{A.key}",
    ]
    for first, second in itertools.product(forms, repeat=2):
        found = dict(load(first, B.key, second, B.key, first))
        assert (found[A], found[B]) == (3, 2), (first, second)


@pytest.mark.parametrize("mark", ["#", "# ", "  ## ", "// ", "REM ", ":: ", f"{RUN_A} # ", f"{A.key} # "])
def test_what_is_commented_out_is_not_read(mark, load):
    found = load(logged(), mark + RUN_B, mark + B.key, "# " + logged())
    assert found[0][1] == 1 and B not in dict(found)


def test_a_prompt_that_looks_like_a_comment_is_named(load):
    with pytest.raises(mi.BadProblem, match="commented out"):
        load(f"# ./{RUN_A}")
    assert load(f"box /opt # ./{RUN_A}", f"#7 0.41 MIOpen(HIP): Command [LogCmdConvolution] {RUN_B}") == [
        (A, 1),
        (B, 1),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n,c,k,size,filter\n2,8,16,9,7,3", "line 3: it has 6 cells"),
        ("n,c,k,size\n2,8,16,9", "filter is missing"),
        ("n,c,k,size,filter\n2,8,sixteen,9,3", "k must be an integer"),
        ("n,c,k,size,filter,strid\n2,8,16,9,3,2", "column strid is no field"),
        ("n;c;k;size;filter;pad\n2;8;16;9;3;1,0", "one number or two"),
        ("n,c,k,h,filter\n2,8,16,9,3", "size is given for h only"),
        ("n,c,k,size,filter\nTotal", "'Total' is no problem"),
        (f"key,uses\n{A.key},3", "name it count"),
        (f"count,key\n#REF!,{A.key}", "#REF! is no count"),
        (f"command,count\n{RUN_A},1.000", "must be an integer"),
        (f'{RUN_A}\n{{"n": 2, "c": 8, "k": 16, "size": 9, "filter": 0}}', "line 3: filter must be"),
        (f"{RUN_A}\n{A.key[:6]}", "line 3: .* is no problem"),
    ],
    ids=lambda text: text[:20],
)
def test_a_line_that_is_not_used_whole_is_reported(text, message, load):
    with pytest.warns(mi.WorkloadWarning, match=message):
        assert load(B.key, text)[0] == (B, 1)


def test_embeddings_and_convolutions_share_a_table(load):
    tables = mi.EmbeddingProblem(tables=[(100, 8), (7, 4)], batch=3, weighted=True)
    header = "n,c,k,size,filter,pad,tables,batch,weighted"
    assert load(header, "2,8,16,9x7,3,1,,,", ',,,,,,"[(100, 8), (7, 4)]",3,TRUE') == [(A, 1), (tables, 1)]


def test_every_registered_type_and_uneven_padding_are_saved(tmp_path):
    pool = "pool-avg-n2-7x8-c3-w3x3-s2x2-p1x1-ceil1-countpad1-fp32"
    uneven = [A.replace(pad_end=(0, -1)), mi.ConvProblem(n=1, c=1, k=1, size=(9,), filter=3, pad="causal")]
    problems = [*mi.load_workload(f"{pool}\nmap-5x7-35:0:7x1:fp32-relu:0-fp32"), *uneven]
    mi.save_workload(problems, tmp_path / "saved")
    assert mi.load_workload(tmp_path / "saved") == problems
    assert mi.load_workload(pool, direction="fwd,bwd").items() == [(problems[0], 1)]


@pytest.mark.parametrize("piece", ['"', "(", "[", "(1,", "1 ", " ", "-", "1-", ",", "#", " #", "1", "[[1]"])
@pytest.mark.parametrize("header", ["n c k size filter", "n,c,k,size,filter"])
def test_long_lines_take_no_quadratic_time(piece, header, load):
    start, line = time.process_time(), piece * (60_000 // len(piece))
    with pytest.warns(mi.WorkloadWarning):
        assert load(A.key, header, line, f"1,1,1,{line}x", f"{line}x") == [(A, 1)]
    assert time.process_time() - start < 5

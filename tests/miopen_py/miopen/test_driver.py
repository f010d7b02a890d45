import shlex

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import miopen_py as mi
from miopen_files import CONV, FLAGS, logged

DEFAULT = mi.ConvProblem(n=100, c=3, k=32, size=(32, 32), filter=3)
DEPTH = {
    "size": (5, 20, 18),
    "filter": (2, 3, 3),
    "pad": (3, 1, 1),
    "stride": (4, 1, 1),
    "dilation": (2, 1, 1),
}
VOLUME = CONV.replace(**DEPTH, output_pad=0)


def read(arguments):
    return mi.load_workload(f"MIOpenDriver {arguments}")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ("-n 9 --batchsize 7", CONV.replace(n=7)),
        ("--in_d 0 --conv_stride_d 0 --dilation_d 0", CONV),
        ("-V 0 -t 1 -i 5 -w 1 -s 1 -P 0 -b 1 -r 0 -o 0 -G 0 -C /c -d a -e b -a c -D d -S 84", CONV),
        ("-_ 3 -! 5 -@ 2 -$ 3 -# 4 -^ 2", VOLUME),
        (
            r"-_ 3 '-!' 5 -@ 2 -\$ 3 '-#' 4 -^ 2 -m trans -% 3",
            VOLUME.replace(transposed=True, output_pad=(3, 0, 0)),
        ),
        ("-I NHWC -f NHWC -O NHWC -g 2", CONV.replace(layout="NHWC", groups=2)),
        ("-z valid", CONV.replace(pad=0)),
        ("-z same -y 7 -x 5 -u 3 -v 2", CONV.replace(filter=(7, 5), stride=(3, 2), pad=(2, 1))),
        ("-z valid -l 2", CONV.replace(dilation=(2, 1))),
        (
            "-z valid -m trans -g 2 -u 2 -Y 1",
            CONV.replace(transposed=True, groups=2, stride=(2, 1), output_pad=(1, 0)),
        ),
    ],
)
def test_flags(extra, expected):
    assert read(f"conv {FLAGS} -F 1 {extra}") == [expected]


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        ("convfp8 -F 1", "3-32-32-3x3-32-30-30-100-0x0-1x1-1x1-0-NCHW-FP8-F"),
        ("convfp16 -F 2 -U bf8 -R fp8", "32-30-30-3x3-3-32-32-100-0x0-1x1-1x1-0-NCHW-FP16-B_cwFP8_coBF8"),
        ("conv -F 1 -m trans -I NHWC", "3-32-32-3x3-32-34-34-100-0x0-1x1-1x1-0-NHWC-NCHW-NCHW-FP32-B"),
        ("conv -F 1 -y 40", "3-32-32-40x3-32-1-30-100-0x0-1x1-1x1-0-NCHW-FP32-F"),
        (
            "convfp16 -F 1 -Z 1 -L 4 -f CHWN",
            "3-32-32-3x3-32-30-30-100-0x0-1x1-1x1-0-NCHWc-CHWNc-NCHWc-FP16-F",
        ),
    ],
)
def test_commands_beyond_convproblem_print_back(arguments, key):
    (problem,) = read(arguments)
    assert problem.key == key
    assert mi.load_workload(mi.driver_command(problem)) == [problem]


def test_defaults_and_directions():
    assert read("conv") == [DEFAULT.replace(direction=name) for name in ("fwd", "bwd", "wrw")]
    assert [problem.direction for problem in read("conv -F 6")] == ["bwd", "wrw"]
    assert read("convint8 -F 0") == [DEFAULT.replace(dtype="int8")]
    with pytest.warns(mi.WorkloadWarning, match="FORW"):
        assert len(read("conv -F $FORW -V $VERIFY")) == 3


def test_fusion():
    assert read(f"CBAInfer -F 4 {FLAGS}") == [CONV.fuse(bias=True, activation="relu")]
    assert read("CBAInferfp16 -F 6") == [DEFAULT.replace(n=32, dtype="fp16").fuse(bias=True)]
    assert read(f"CAInfer {FLAGS} -m 8 -A 0.25") == [CONV.fuse(activation="leakyrelu", alpha=0.25)]
    with pytest.raises(mi.BadProblem, match="batch norm"):
        read(f"CBAInfer {FLAGS}")


def test_the_quirks_of_logged_commands():
    transposed = logged().replace("-m conv -g 1", "-m trans -g 2")
    assert mi.load_workload(transposed) == [CONV.replace(k=64, groups=2, transposed=True)]
    fused = f"MIOpen(HIP): Command [LogCmdFusion] ./bin/MIOpenDriver CBAInferfp16 -F 4 {FLAGS} -g 1"
    assert mi.load_workload(fused)[0].dtype == "bf16"
    old = f"miopenConvolutionBackwardData: ./bin/MIOpenDriver conv {FLAGS} -m conv -g 1 -t 1"
    assert mi.load_workload(old) == [CONV.replace(direction="bwd")]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("conv --batch 4", "no flag '--batch'"),
        ("conv -n -c 4", "'-n' has no value"),
        ("conv -n 4 stray -c 4", "'stray'"),
        ("conv -n four", "--batchsize must be an integer"),
        ("conv -H 99999999999", "--in_h must be between"),
        ("conv -u 0", "--conv_stride_h"),
        ("conv -g 2", "groups"),
        ("conv -F 8", "--forw"),
        ("conv -m trans -Y 1", "output padding"),
        ("convfp64 -n 1", "convfp16"),
    ],
)
def test_a_bad_command_names_its_fault(arguments, cause):
    with pytest.raises(mi.BadProblem, match=cause):
        read(arguments)


@st.composite
def problems(draw):
    rank, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    ranges = {"size": (1, 30), "filter": (1, 3), "stride": (1, 3), "pad": (0, 2), "dilation": (1, 2)}
    fields = {name: draw(st.tuples(*[st.integers(*bounds)] * rank)) for name, bounds in ranges.items()}
    choices = {
        "dtype": ["fp32", "fp16", "bf16", "int8"],
        "layout": ["NCHW", "NHWC"],
        "direction": ["fwd", "bwd", "wrw"],
    }
    fields |= {name: draw(st.sampled_from(options)) for name, options in choices.items()}
    if draw(st.booleans()):
        fields |= {"transposed": True, "output_pad": [step - 1 for step in fields["stride"]]}
    try:
        return mi.ConvProblem(n=3, c=2 * groups, k=5 * groups, groups=groups, **fields)
    except mi.BadProblem:
        assume(False)


@pytest.mark.filterwarnings("error")
@given(problems())
def test_any_problem_prints_back(problem):
    command = mi.driver_command(problem)
    (again,) = mi.load_workload(command)
    assert again.key == problem.key
    assert again == problem or problem.rank == 1
    assert shlex.join(command.split()) == command


@pytest.mark.parametrize("fusion", [{"bias": True}, {}, {"bias": True, "activation": "tanh", "beta": -1e-7}])
def test_a_fused_problem_prints_back(fusion):
    assert mi.load_workload(mi.driver_command(CONV.fuse(**fusion))) == [CONV.fuse(**fusion)]
    assert mi.load_workload(mi.driver_command(CONV.fuse(residual=True, **fusion))) == [CONV]


def test_only_a_convolution_has_a_command():
    with pytest.raises(mi.BadProblem, match="not EmbeddingProblem"):
        mi.driver_command(mi.EmbeddingProblem(tables=[(8, 8)], batch=1))

"""On the card: streams, graphs, threads, views and the kernel cache."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gpu_cases
import miopen_py as mi

pytestmark = pytest.mark.gpu

# Channels first, so that a call is several launches through its workspace.
PROBLEM = mi.ConvProblem(n=16, c=64, k=128, size=(16, 16), filter=3, pad=1, dtype="fp16")


def operands(problem=PROBLEM):
    return [torch.randn(operand.shape, device="cuda").half() for operand in problem.operands[:2]]


def assert_convolved(y, x, w):
    expected = torch.nn.functional.conv2d(x.cpu().double(), w.cpu().double(), padding=1)
    assert (y.cpu() - expected).abs().max() < 3e-3 * expected.abs().max()


def test_unaligned_and_strided_views(card):
    x, w = operands()
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    strided = w.contiguous(memory_format=torch.channels_last)
    solution = mi.find_convolution(PROBLEM, card)
    assert_convolved(solution(shifted, strided), x, w)
    with pytest.raises(mi.BadOperand, match="aligned"):
        solution(x, w, out=x.new_empty(PROBLEM.operands[2].size + 1)[1:].view(PROBLEM.y_shape))
    with pytest.raises(mi.BadOperand, match="on cuda"):
        solution(x.cpu(), w)


def test_a_call_waits_for_its_own_stream(card):
    solution, (source, w) = mi.find_convolution(PROBLEM, card).compile(), operands()
    x, stream = torch.zeros_like(source), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        y = solution(x.copy_(source), w)
    stream.synchronize()
    assert_convolved(y, source, w)


def test_a_chain_of_overlapping_launches_keeps_its_order(card):
    problem = PROBLEM.replace(c=128, layout="NHWC")
    solution, (x, w) = mi.find_convolution(problem, card), operands(problem)
    w /= 34

    def chain(between):
        first, second = x.clone(), torch.empty_like(x)
        for _ in range(20):
            first, second = solution(first, w, out=second), first
            between()
        return first

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    graph.replay()
    assert expected.isfinite().all() and torch.equal(result, expected)


@pytest.mark.parametrize("mode", ["fast", "hybrid"])
def test_a_first_call_can_be_captured_and_measures_nothing(mode):
    (x, w), graph = operands(), torch.cuda.CUDAGraph()
    with mi.Handle("gpu", ":memory:", mode=mode) as handle:
        with torch.cuda.graph(graph):
            y = mi.find_convolution(PROBLEM, handle)(x, w)
        x.normal_()
        graph.replay()
        assert_convolved(y, x, w)
        assert handle.stats.measurements == 0


def test_many_threads_share_a_solution(card):
    solution, inputs = mi.find_convolution(PROBLEM, card), [operands() for _ in range(8)]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda pair: [solution(*pair) for _ in range(50)], inputs))
    for outputs, pair in zip(results, inputs, strict=True):
        assert_convolved(outputs[0], *pair)
        assert all(torch.equal(output, outputs[0]) for output in outputs)


def test_two_stage_gradients_repeat_exactly(card):
    problem = PROBLEM.replace(direction="wrw")
    solution, inputs = mi.find_convolution(problem, card, solver="GpuWrwTwoStage"), operands(problem)
    assert solution.config["split"] > 1
    assert all(torch.equal(solution(*inputs), solution(*inputs)) for _ in range(20))


def test_the_disk_cache_spares_compiles_and_survives_damage(tmp_path):
    def compiles():
        with mi.Handle("gpu", ":memory:", cache_dir=tmp_path) as handle:
            x, w = operands()
            assert_convolved(mi.find_convolution(PROBLEM, handle)(x, w), x, w)
            return handle.stats.compiles

    assert compiles() > 0
    assert compiles() == 0
    next(tmp_path.glob("gpu/*.cubin")).write_bytes(b"damaged")
    with pytest.warns(mi.Warning, match="damaged"):
        assert compiles() == 1


def test_running_out_of_memory_is_recognised_and_leaves_the_card_usable(card):
    runtime = gpu_cases.context(card).target.runtime
    with pytest.raises(RuntimeError) as caught:
        runtime.take_workspace(1 << 44)
    assert runtime.is_out_of_memory(caught.value)
    x, w = operands()
    assert_convolved(mi.find_convolution(PROBLEM, card)(x, w), x, w)

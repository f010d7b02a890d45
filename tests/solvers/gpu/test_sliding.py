"""The depthwise kernel that slides down the image, on random layers."""

import random

import pytest

import gpu_cases
import miopen_py as mi
from solvers.gpu.conv.planning import sliding


def cases(count, longest):
    rng, found = random.Random(0), []
    while len(found) < count:
        c, taps = rng.choice([2, 3, 4, 12]), (rng.choice([2, 3, 3, 5, 7]), rng.choice([1, 2, 3, 5]))
        try:
            problem = mi.ConvProblem(
                n=rng.randint(1, 3),
                **dict.fromkeys(("c", "k", "groups"), c),
                size=(rng.randint(1, longest), rng.randint(1, longest)),
                filter=taps,
                stride=rng.choice([1, 1, 2, (2, 1), (1, 2)]),
                pad=[rng.randrange(each) for each in taps],
                pad_end=[rng.randint(-1, each + 2) for each in taps],
                direction=rng.choice(["fwd", "fwd", "bwd"]),
                dtype=rng.choice(["fp32", "fp16", "bf16"]),
                layout="NHWC",
            )
        except mi.BadProblem:
            continue
        if shapes := sliding.shapes(problem):
            rows = sliding.sides(problem)[0][1]
            slide = sliding.Slide(*rng.choice(shapes), rng.choice([rows, rng.randint(1, rows)]))
            is_fused = problem.direction == "fwd" and rng.random() < 0.5
            problem = gpu_cases.fused(problem, "silu") if is_fused else problem
            found.append((problem, "GpuDepthwise", slide._asdict()))
    return found


def test_in_the_interpreter(interpreter):
    assert interpreter.submit(gpu_cases.interpreted_faults, cases(16, 7)).result() == []


@pytest.mark.gpu
def test_on_a_card(card):
    admitted = [(p, gpu_cases.admitted(card, name, p, config)) for p, name, config in cases(24, 60)]
    assert gpu_cases.faults(card, admitted) == []


def test_a_batch_too_small_for_the_card_is_cut_into_bands_or_patches():
    layer = {"c": 96, "k": 96, "groups": 96, "size": (56, 56), "filter": 7, "pad": 3, "layout": "NHWC"}
    problems = [mi.ConvProblem(n=n, dtype="bf16", **layer) for n in (128, 8, 1)]
    busy, slack, idle = (mi.find_convolution(problem, gpu_cases.imaginary()).config for problem in problems)
    assert busy["band"] >= 28 and slack["band"] <= 14 and "band" not in idle

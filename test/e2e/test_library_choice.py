"""Which matmuls are generated, in what precision, and how the others reach the library."""

import logging
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import torch_mlc
from torch_mlc.driver.build import plan_for
from torch_mlc.driver.plan_tuning import Variants
from torch_mlc.passes.library.heuristics import reason_to_call_library
from torch_mlc.passes.library.problems import LibraryProblem
from torch_mlc.plan import LibraryCall
from torch_mlc.targets.description import find_target

BF16 = torch.bfloat16


def empty(*shape):
    return torch.empty(shape, dtype=BF16)


def test_each_problem_is_listed_and_an_attribute_decides_it():
    def function(x, w, batch, image, filters):
        return (
            F.linear(x, w),
            x[:, 1:9] @ w[:8],
            batch @ batch.mT,
            torch.addbmm(x[:1, :1], batch, batch.mT),
            w @ x[0],
            F.conv2d(image, filters[:, :3], stride=2, groups=2),
            F.conv2d(image, filters[:6, :1], padding=1, groups=6),
        )

    arguments = empty(5, 16), empty(24, 16), empty(3, 7, 9), empty(2, 6, 9, 9), empty(8, 6, 3, 3)
    compiled = torch_mlc.compile(function, arguments, target="sim").inference
    variants = Variants.of(compiled.source, compiled.target)
    assert {problem.name: problem.is_generated for problem in variants.problems} == {
        "matmul of 1 x 5 x 24 x 16 in bfloat16": True,
        "matmul of 1 x 5 x 16 x 8 in bfloat16, unaligned": False,
        "matmul of 3 x 7 x 7 x 9 in bfloat16, unaligned": True,
        "matmul of 1 x 7 x 7 x 27 in bfloat16, unaligned": False,
        "matmul of 1 x 24 x 1 x 16 in bfloat16": True,
        "convolution of 2 x 32 x 4 x 27 in bfloat16": False,
        "depthwise of 6 x 162 x 1 x 9 in bfloat16": True,
    }

    def reasons(choice):
        steps = plan_for(variants.source(frozenset(choice)), compiled.target).steps
        return [step.reason for step in steps if isinstance(step, LibraryCall)]

    assert not reasons(range(7))
    assert len(reasons([])) == 7 and reasons([]).count("the autotuner chose the library") == 4


@pytest.mark.parametrize(("name", "calls"), [("cpu", 1), ("sm_80", 0), ("sim", 0)])
def test_the_choice_follows_the_target(name, calls):
    report = torch_mlc.explain(torch.mv, (empty(4, 8), empty(8)), target=name)
    assert len(report.library_calls) == calls


def test_a_small_f32_product_is_one_kernel_with_its_neighbours(target):
    def function(x, weight, bias):
        return F.linear(x, weight, bias).relu()

    arguments = target.randn(19, 40), target.randn(24, 40), target.randn(24)
    report = target.explain(function, *arguments)
    assert (len(report.kernels), len(report.library_calls)) == (1, target.name == "cpu")
    target.check(function, *arguments)


@pytest.mark.parametrize(
    "change",
    [
        *(
            {"m": 8192, "n": 64},
            {"n": 16, "k": 2048},
            {"k": 8},
            {"batch": 2},
            {"kind": "convolution"},
        ),
        *({"aligned": False}, {"varies": "m"}),
    ],
    ids=str,
)
def test_other_f32_products_are_library_calls(change):
    small, gpu = (
        LibraryProblem("matmul", 1, 64, 256, 256, "float32", False, True),
        find_target("sm_90"),
    )
    assert reason_to_call_library(small, gpu) is None
    assert "too small to gain" in reason_to_call_library(replace(small, **change), gpu)


@pytest.mark.parametrize(
    ("change", "is_generated"),
    [({}, True), ({"tf32": True}, True), ({"varies": "k"}, False), ({"dtype": "float64"}, False)],
    ids=str,
)
def test_large_f32_products_are_generated(change, is_generated):
    problem = replace(LibraryProblem("matmul", 1, 1024, 256, 256, "float32"), **change)
    assert (reason_to_call_library(problem, find_target("sm_90")) is None) == is_generated


@pytest.mark.parametrize(("k", "is_across", "calls"), [(8192, 1, 1), (8192, 0, 0), (4096, 1, 0)])
def test_a_long_sum_is_the_librarys_only_in_a_weights_gradient(k, is_across, calls):
    left = empty(k, 256).T if is_across else empty(256, k)
    report = torch_mlc.explain(torch.mm, (left, empty(k, 256)), target="sm_90")
    assert len(report.library_calls) == calls


def block(tokens, table, first, second, total):
    x = F.layer_norm(table[tokens - 1000], table.shape[1:])
    q = F.gelu(F.linear(x, first))[None, None]
    total.add_(F.linear(F.scaled_dot_product_attention(q, q, q)[0, 0], second))
    return total.relu()


@pytest.mark.usually_on()
def test_autotuning_times_whole_plans(target, tmp_path, monkeypatch, caplog):
    if target.name != "cuda":
        pytest.skip("only a GPU has the choice")
    monkeypatch.setenv("MLC_CACHE_DIR", str(tmp_path))
    caplog.set_level(logging.INFO, "torch_mlc.autotune")
    shapes = (50, 256), (128, 256), (256, 128), (200, 256)
    weights = [target.randn(*shape, dtype=BF16) / 8 for shape in shapes]
    arguments = [target.randint(1000, 1050, 200), *weights]
    before, state = [tensor.clone() for tensor in arguments], torch.cuda.get_rng_state()
    compiled = torch_mlc.compile(block, arguments, autotune=True)
    assert all(map(torch.equal, arguments, before))
    assert torch.equal(state, torch.cuda.get_rng_state())
    target.check(block, *arguments, compiled=compiled)

    notes = [record.message for record in caplog.records if record.name == "torch_mlc.autotune"]
    assert all(" us with " in note for note in notes), notes
    assert sum(note.startswith("the plan:") for note in notes) >= 5
    assert any("DotSchedule" in note for note in notes)
    caplog.clear()
    assert (
        torch_mlc.compile(block, arguments, autotune=True).inference.plan == compiled.inference.plan
    )
    assert not [record for record in caplog.records if record.name == "torch_mlc.autotune"]


@pytest.mark.usefixtures("untuned_gpu")
@pytest.mark.parametrize("has_bias", [False, True])
def test_an_unaligned_product(target, has_bias):
    """On a GPU, a large half-precision one runs as two aligned calls."""
    shapes = [(256, 1024), (4101, 1024), (4101,)][: 2 + has_bias]
    arguments = [target.randint(-1, 2, *shape, dtype=torch.bfloat16) for shape in shapes]
    compiled = target.export(F.linear, *arguments)
    assert len(target.explain(F.linear, *arguments).library_calls) == 1 + (target.name != "cpu")
    target.check(F.linear, *arguments, compiled=compiled)


@pytest.mark.usefixtures("untuned_gpu")
@pytest.mark.parametrize(
    ("rows", "columns", "dtype"),
    [(256, 4104, torch.bfloat16), (1, 50257, torch.bfloat16), (256, 4101, torch.float32)],
)
def test_other_products_stay_whole(rows, columns, dtype):
    arguments = [torch.empty(size, 1024, dtype=dtype) for size in (rows, columns)]
    assert len(torch_mlc.explain(F.linear, arguments, target="sm_90").library_calls) == 1


@pytest.mark.parametrize("sizes", [(1024, 1024, 1027), (1024, 1027, 1024)])
def test_large_matmuls_of_odd_sizes_reach_the_library_aligned(target, untuned_gpu, sizes):
    if target.name == "cpu":
        pytest.skip("a CPU's libraries take any alignment")
    m, k, n = sizes
    x, w = target.randn(m, k, dtype=torch.bfloat16), target.randn(n, k, dtype=torch.bfloat16) / 8

    def function(x, w):
        return (x @ w.T)[::97].float() * 2

    compiled = target.export(function, x, w)
    target.check(function, x, w, compiled=compiled)
    calls = [step for step in compiled.inference.plan.steps if type(step) is LibraryCall]
    assert calls and all(call.outputs[0][1].shape[1].constant % 8 == 0 for call in calls)


def test_a_batch_of_short_gemvs_is_one_reduction():
    def mixed(values, scores):
        return values @ scores.softmax(1)

    arguments = torch.empty(4096, 64, 9), torch.empty(4096, 9, 1)
    assert not torch_mlc.explain(mixed, arguments, target="sm_90").library_calls

"""The autotuner's search, with a referee that decides by decree, and the real referee apart."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from graphs import CPU, FAULTY_PROGRAM, graph
from stacks import cached, source_of, stack

import torch_mlc
from torch_mlc.compiler import compile_plan, ir_at
from torch_mlc.driver import jobs, tuning, work, worker
from torch_mlc.driver.build import plan_for, text_at
from torch_mlc.driver.pool import POOL
from torch_mlc.ir.dot_schedule import DotSchedule
from torch_mlc.measure import kernel_trials
from torch_mlc.measure.kernel_trials import Trials, clear_winner
from torch_mlc.runtime.simulated import load_on_simulator
from torch_mlc.targets.description import find_target


class PicksTheLast:
    def __init__(self, card="card"):
        self.card, self.sizes, self.fields = card, [], []

    def judge(self, kernels, buffers, stored, is_matmul):
        self.sizes.append(buffers[0].shape[0])
        self.fields.append(kernels)
        return list(kernels)[-1]


def tuned_plan_for(source, target, benchmarker):
    return tuning.tuned_plan_for(source, target, tuning.Tuner(benchmarker))


def run(job):
    return work.carry_out(job, lambda stage: None)


def candidates_of(source, target=CPU):
    parts = run(jobs.SplitGraph(source, target)).kernels
    return [run(jobs.ListCandidates(part.source, target)) for part in parts]


@pytest.mark.parametrize("name", ["cpu", "sm_90"])
def test_the_winner_is_in_the_plan_and_in_the_ir(name, tmp_path, monkeypatch):
    source, target, benchmarker = graph(64), find_target(name), PicksTheLast()
    monkeypatch.setenv("MLC_DUMP_DIR", str(tmp_path / "dump"))
    plan, schedules = tuned_plan_for(source, target, benchmarker)
    monkeypatch.delenv("MLC_DUMP_DIR")
    assert plan.steps[0].kernel == list(benchmarker.fields[0].values())[-1]
    assert plan != plan_for(source, target)
    fused = text_at(source, target, "fused", schedules)
    assert compile_plan(fused, target).steps[0].kernel == plan.steps[0].kernel
    assert text_at(source, target, "llvm", schedules) == ir_at(fused, target, "llvm")
    assert next(tmp_path.glob("dump/*/*-fused.mlir")).read_text() == fused


def test_winners_are_kept_by_kernel_and_card(counted):
    first = tuned_plan_for(graph(64), CPU, PicksTheLast())
    counted()
    same, other = PicksTheLast(), PicksTheLast("other card")
    assert tuned_plan_for(graph(64), CPU, same) == first and counted() == (0, 0, 1)
    assert len(tuned_plan_for(graph(64, 128), CPU, same)[1]) == 2
    tuned_plan_for(graph(64), CPU, other)
    assert (same.sizes, other.sizes) == ([128], [64])


def test_the_budget_goes_to_large_kernels_first_and_the_next_compile_goes_on(monkeypatch):
    class Slow(PicksTheLast):
        def judge(self, *trial):
            clock.now += tuning.BUDGET_SECONDS + 1
            return super().judge(*trial)

    class clock:
        now = 0

        def monotonic():
            return clock.now

    monkeypatch.setattr(tuning, "time", clock)
    benchmarker = Slow()
    tuned = [len(tuned_plan_for(graph(64, 512), CPU, benchmarker)[1]) for _ in range(3)]
    assert (tuned, benchmarker.sizes) == ([1, 2, 2], [512, 64])


def test_a_candidate_that_crashes_the_compiler_is_left_out(monkeypatch):
    monkeypatch.setattr(worker, "PROGRAM", FAULTY_PROGRAM)
    POOL.stop()
    benchmarker = PicksTheLast()
    try:
        tuned_plan_for(graph(64, file="tile-narrow.py"), CPU, benchmarker)
    finally:
        POOL.stop()
    (field,) = candidates_of(graph(64))
    wide = [str(each) for each in field.schedules if each.tile != (CPU.vector_bytes // 4, 1)]
    assert list(benchmarker.fields[0]) == wide and len(wide) < len(field.schedules)


LOOK_UP = b"""
func.func @main(%table: tensor<3xf32>, %indices: tensor<64xi64>) -> tensor<64xf32> {
  %empty = tensor.empty() : tensor<64xf32>
  %found = linalg.map ins(%indices : tensor<64xi64>) outs(%empty : tensor<64xf32>)
    (%wide: i64, %unused: f32) {
      %index = arith.index_cast %wide : i64 to index
      %element = tensor.extract %table[%index] : tensor<3xf32>
      linalg.yield %element : f32
    }
  return %found : tensor<64xf32>
}"""


def test_a_trial_survives_indices_that_are_out_of_range_and_the_winner_does_not():
    sim = find_target("sim")
    trial, (real,) = (
        run(kind(candidates_of(LOOK_UP, sim)[0].parts[-1].source, sim))
        for kind in (jobs.BuildTrial, jobs.BuildKernel)
    )
    tensors = [torch.arange(-32, 32), torch.ones(3), torch.zeros(64)]
    load_on_simulator(trial.kernel, None)(())(tensors)
    assert not trial.is_final
    assert tensors[2].eq(1).all()
    with pytest.raises(IndexError):
        load_on_simulator(real, None)(())(tensors)


def test_a_scatter_is_not_tuned():
    fields = candidates_of(source_of(stack(cached, 1)), find_target("sm_90"))
    text = ir_at(source_of(stack(cached, 1)), find_target("sm_90"), "fused")
    scatters = re.findall(r'private @(\w+)(?:(?!func\.func).)*"mlc.scatter"', text, re.DOTALL)
    assert {len(field.parts) for field in fields if field.name in scatters} == {1}


def later_is_faster(self, runs):
    return [[1.0 / (1 + number)] * 5 for number in range(len(runs))]


def test_a_fast_but_wrong_candidate_loses(monkeypatch):
    (field,), (other,) = (candidates_of(graph(64, op=op, width=1)) for op in ("sin", "cos"))
    default, right, wrong = (
        run(jobs.BuildTrial(part.source, CPU)).kernel for part in (*field.parts[:2], other.parts[0])
    )
    short = replace(right, blocks=right.blocks - 1)
    kernels = {"default": default, "right": right, "wrong": wrong, "short": short}

    monkeypatch.setattr(kernel_trials.Trials, "_time", later_is_faster)
    state = torch.get_rng_state()
    assert Trials(torch.device("cpu")).judge(kernels, field.buffers, field.stored) == "right"
    assert torch.equal(state, torch.get_rng_state())


def product(function, target):
    arguments = [torch.ones(16, 512, dtype=torch.bfloat16) for _ in range(2)]
    return torch_mlc.compile(function, arguments, target=target.name, library_calls=False)


def test_a_matrix_product_is_tuned():
    sim, benchmarker = find_target("sim"), PicksTheLast()
    source = product(F.linear, sim).inference.source
    plan, schedules = tuned_plan_for(source, sim, benchmarker)
    (winner,) = schedules.values()
    assert isinstance(winner, DotSchedule) and str(winner) == list(benchmarker.fields[0])[-1]
    assert plan != plan_for(source, sim)
    fused = text_at(source, sim, "fused", schedules)
    assert compile_plan(fused, sim).steps[0].kernel == plan.steps[0].kernel


def test_a_product_that_misplaces_rows_loses(monkeypatch):
    sim = find_target("sim")
    (field,), (other,) = (
        candidates_of(product(function, sim).inference.source, sim)
        for function in (F.linear, lambda x, w: F.linear(x.flip(0), w))
    )
    parts = {"default": field.parts[0], "right": field.parts[-1], "wrong": other.parts[0]}
    kernels = {
        label: run(jobs.BuildTrial(part.source, sim)).kernel for label, part in parts.items()
    }
    monkeypatch.setattr(kernel_trials.launchers, "load_on_cpu", load_on_simulator)
    monkeypatch.setattr(kernel_trials.Trials, "_time", later_is_faster)
    benchmarker = Trials(torch.device("cpu"))
    assert benchmarker.judge(kernels, field.buffers, field.stored, field.is_matmul) == "right"


@pytest.mark.parametrize(
    ("other", "winner"),
    [
        ([80, 81, 82, 83, 300], 0),  # Too unsteady to tell.
        ([80, 81, 82, 83, 84], 1),
        ([99, 99, 99, 99, 99], 0),  # Steady, but too little.
        ([120, 121, 122, 123, 124], 0),
    ],
)
def test_only_a_clear_gain_beats_the_default(other, winner):
    assert clear_winner([[100e-6] * 5, [n * 1e-6 for n in other]]) == winner

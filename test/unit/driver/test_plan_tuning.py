"""The search for the matmuls to generate, with referees that decide by decree."""

from dataclasses import replace

import pytest
import torch

import torch_mlc
from torch_mlc.driver import plan_tuning, tuning
from torch_mlc.jit import autotuning, variant_builder
from torch_mlc.measure import plan_trials
from torch_mlc.measure.plan_trials import PlanTrials, clear_gains
from torch_mlc.plan import LibraryCall

WIDTHS = (8, 24, 16)  # In f64, whose plain reductions are quick to compile.


def layers(x, *weights):
    return [(x @ weight).relu() for weight in weights]


def examples(widths=WIDTHS):
    return [
        torch.randn(shape, dtype=torch.float64) for shape in [(4, 8), *((8, n) for n in widths)]
    ]


def library_widths(plan):
    calls = [step for step in plan.steps if isinstance(step, LibraryCall)]
    return {call.outputs[0][1].shape[1].constant for call in calls if "mm" in call.function}


class Decree:
    """A plan's time is the sum of `costs` for its library calls, by their widths."""

    def __init__(self, costs, card="card"):
        self.costs, self.card, self.trials = costs, card, []

    def seconds(self, plan):
        return sum(self.costs[width] for width in library_widths(plan))

    def faster_plans(self, reference, plans):
        assert library_widths(reference) == set(self.costs)
        self.trials.append([library_widths(plan) for plan in plans.values()])
        first, *others = plans
        faster = [n for n in others if self.seconds(plans[n]) < self.seconds(plans[first])]
        return [*sorted(faster, key=lambda label: self.seconds(plans[label])), first]


@pytest.fixture
def tune(monkeypatch):
    """Compiles for the simulator, as if that could be timed."""
    monkeypatch.setattr(variant_builder, "_can_time", lambda *_: True)
    monkeypatch.setattr(tuning.Search, "_winner", lambda *_: 0)  # Schedules have their own tests.

    def compile_with(benchmarker, function=layers, arguments=None, **options):
        monkeypatch.setattr(autotuning, "Trials", lambda *_: benchmarker)
        if hasattr(benchmarker, "faster_plans"):
            monkeypatch.setattr(autotuning, "PlanTrials", lambda *_: benchmarker)
        options = {"target": "sim", "autotune": True} | options
        return torch_mlc.compile(function, arguments or examples(), **options)

    return compile_with


def test_each_problem_goes_its_faster_way_and_the_choice_is_kept_by_card(tune):
    benchmarker, arguments = Decree({8: -1, 24: 5, 16: -2}), examples()
    compiled = tune(benchmarker)
    assert library_widths(compiled.inference.plan) == {8, 16}
    torch.testing.assert_close(compiled(*arguments), layers(*arguments))
    opening, flips, together = benchmarker.trials
    assert opening[-1] == set() and {8, 16, 24} in opening
    assert (flips, together) == ([set(), {24}, {16}, {8}], [{16}, {8, 16}])

    same, other = Decree({8: 1, 24: 1, 16: 1}), Decree({8: -1, 24: -1, 16: -1}, "other card")
    assert library_widths(tune(same).inference.plan) == {8, 16} and not same.trials
    assert library_widths(tune(other).inference.plan) == {8, 16, 24}


def test_the_next_compile_goes_on_where_the_budget_ran_out(tune, monkeypatch):
    class clock:
        now = 0

        def monotonic():
            return clock.now

    class Slow(Decree):
        def faster_plans(self, *trial):
            clock.now += tuning.BUDGET_SECONDS
            return super().faster_plans(*trial)

    monkeypatch.setattr(tuning, "time", clock)
    monkeypatch.setattr(plan_tuning, "_FLIPS_AT_ONCE", 2)
    benchmarker = Slow({8: -1, 24: 5, 16: -2})
    found = [library_widths(tune(benchmarker).inference.plan) for _ in range(4)]
    assert found == [set(), {16}, {8, 16}, {8, 16}] and len(benchmarker.trials) == 3


def test_an_untuned_card_times_its_large_matmuls_once_and_briefly(tune, monkeypatch):
    class Quick(Decree):
        def faster_plans(self, reference, plans):
            monkeypatch.setattr(tuning.Tuner, "has_spent", lambda *_: self.card == "slow")
            return super().faster_plans(reference, plans)

    def widths(benchmarker):
        found = tune(benchmarker, arguments=arguments, target="sm_86", autotune=False)
        return library_widths(found.inference.plan)

    monkeypatch.setattr(variant_builder, "_times_matmuls", lambda *_: True)
    monkeypatch.setattr(tuning.Search, "tune", None)
    monkeypatch.setattr("torch_mlc.jit.warm.start.graph_key", lambda *_: None)  # Knows no decree.
    shapes = (2048, 512), (512, 8), (512, 512), (512, 1024)
    arguments, costs = [torch.empty(s, dtype=torch.half) for s in shapes], {512: 2, 1024: -1}
    assert widths(Quick(costs)) == {1024}
    assert widths(again := Quick({})) == {1024} and not again.trials
    assert widths(slow := Quick(costs, "slow")) == widths(slow) == set()
    assert slow.trials == [[{512, 1024}, set()]]


def test_a_trial_that_cannot_be_held_settles_nothing(tune):
    class NoMemory(Decree):
        def faster_plans(self, reference, plans):
            return None

    arguments = examples([8])
    default = torch_mlc.compile(layers, arguments, target="sim").inference.plan
    assert tune(NoMemory({}), arguments=arguments).inference.plan == default
    assert not library_widths(tune(Decree({8: 1}), arguments=arguments).inference.plan)


@pytest.mark.parametrize("options", [{"library_calls": False}, {"target": "cpu"}])
def test_with_no_choice_to_make_no_plans_are_timed(tune, options):
    benchmarker = Decree({8: 1})
    tune(benchmarker, arguments=examples([8]), **options)
    assert not benchmarker.trials


CALLS = []


@torch.library.custom_op("mlc_test::noted", mutates_args=())
def noted(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(x)
    return x.clone()


noted.register_fake(torch.empty_like)


def hazards(x, weight, total, table):
    hidden = noted(x @ weight) + torch.rand(4, 8, dtype=x.dtype)
    total.add_(hidden)
    return table[hidden.sort().indices - 100]  # Out of range, for any input.


@pytest.fixture
def later_is_faster(monkeypatch):
    def time(self, runs):
        return [[1.0 / (1 + number)] * 5 for number in range(len(runs))]

    monkeypatch.setattr(plan_trials.PlanTrials, "_time", time)


class Schedules:
    card = "card"


def test_real_trials_have_no_effects(tune, later_is_faster):
    arguments = [*examples([8]), torch.zeros(4, 8, dtype=torch.float64), torch.ones(3)]
    before, state = [tensor.clone() for tensor in arguments], torch.get_rng_state()
    plan = tune(Schedules(), hazards, arguments).inference.plan
    assert not library_widths(plan) and not CALLS
    assert all(map(torch.equal, arguments, before)) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("after", [torch.neg, noted], ids=["result", "operand of a call"])
def test_a_fast_but_wrong_plan_loses(later_is_faster, after):
    def plan_of(activation):
        return torch_mlc.compile(lambda x, w: after(activation(x @ w)), arguments).inference.plan

    arguments = examples([8])
    reference, wrong = plan_of(torch.sin), plan_of(torch.tanh)
    plans = {"first": reference, "right": replace(reference), "wrong": wrong}
    trials = PlanTrials(torch.device("cpu"), arguments, is_approximate=True)
    assert trials.faster_plans(reference, plans) == ["right", "first"]


@pytest.mark.parametrize(
    ("other", "gains"),
    [
        ([99, 109, 119, 129, 139], [1]),  # Less than the drift, but in every round.
        ([90, 120, 100, 140, 130], []),
        ([99.9, 109.9, 119.9, 129.9, 139.9], []),
    ],
)
def test_only_a_steady_gain_counts(other, gains):
    times = [[100, 110, 120, 130, 140], other]
    assert clear_gains([[n * 1e-6 for n in samples] for samples in times]) == gains

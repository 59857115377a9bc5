"""Chooses by measurement which of a graph's matmuls and convolutions are generated.

A generated matmul takes in the kernels around it, and a library call needs them, so only whole
plans compare fairly. The search starts from the fastest of three: none generated, all, and those
that the heuristic picks. It then tries each problem the other way, largest first.

Without `autotune`, a GPU that has no fitted costs gets a short search, of its large problems alone.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch_mlir import ir

from torch_mlc.driver import jobs
from torch_mlc.driver.build import Build
from torch_mlc.driver.pool import worker_limit
from torch_mlc.driver.progress import Progress
from torch_mlc.driver.tuning import Search, Tuner
from torch_mlc.ir.context import bytecode_of, mlir_context
from torch_mlc.ir.module import LIBRARY_CALLS
from torch_mlc.plan import Plan
from torch_mlc.targets.description import Target

# The shares of the budget by which each phase stops. A generated kernel competes under its best
# schedule, so those come first. The rest is for the kernels of the plan that wins.
_SCHEDULES_UNTIL, _CHOICES_UNTIL = 0.5, 0.85
# So many plans are fused in parallel, and timed side by side.
_FLIPS_AT_ONCE = 8

Choice = frozenset[int]
"""The positions of the problems that are generated."""

_NONE: Choice = frozenset()


@dataclass(frozen=True)
class Variants:
    """The ways to compile one graph, which differ only in the attribute `mlc.library_calls`."""

    graph: bytes
    problems: Sequence[jobs.OpenProblem]
    """Largest first."""

    @classmethod
    def of(cls, graph: bytes, target: Target) -> "Variants":
        with Progress() as progress:
            build, job = Build(graph, target, progress), jobs.ListProblems(graph, target)
            if (problems := build.load(build.key(job))) is None:
                build.store(build.key(job), problems := build.run_one(job, "listing the matmuls"))
            return cls(graph, problems)

    @property
    def default(self) -> Choice:
        return frozenset(n for n, problem in enumerate(self.problems) if problem.is_generated)

    @property
    def unproven(self) -> list[int]:
        return [number for number, problem in enumerate(self.problems) if problem.is_unproven]

    def source(self, choice: Choice) -> bytes:
        with mlir_context():
            module = ir.Module.parse(self.graph)
            calls = {p.name: ir.BoolAttr.get(n not in choice) for n, p in enumerate(self.problems)}
            module.operation.attributes[LIBRARY_CALLS] = ir.DictAttr.get(calls)
            return bytecode_of(module)


class PlanBenchmarker(Protocol):
    def faster_plans(self, reference: Plan, plans: Mapping[str, Plan]) -> list[str] | None:
        """The labels of the plans that are clearly faster than the first, fastest first, and then
        the first. A plan whose results are not those of `reference` is left out, and does not
        count as the first. None if the trial could not be held."""


def measured_choice(
    variants: Variants, target: Target, tuner: Tuner, benchmarker: PlanBenchmarker
) -> Choice:
    with Progress() as progress:
        count = len(variants.problems)
        source = variants.source(frozenset(range(count)))
        build = Build(source, target, progress)
        key = build.key(jobs.SplitGraph(source, target), "chosen", tuner.benchmarker.card)
        best, decided = build.load(key) or (None, 0)
        search = _ChoiceSearch(variants, build, Search(build, tuner), benchmarker)
        if best is None:
            if (best := search.opening()) is None:
                return variants.default
            decided = count if count == 1 else 0  # The opening has tried a lone one both ways.
            build.store(key, (best, decided))
        while decided < count and not tuner.has_spent(_CHOICES_UNTIL):
            progress.activity = f"chose for {decided} of {count} matmuls"
            batch = range(decided, min(decided + _FLIPS_AT_ONCE, count))
            if (better := search.flip(best, batch)) is None:
                break
            best, decided = better, batch.stop
            build.store(key, (best, decided))
        return best


def quick_choice(
    variants: Variants, target: Target, tuner: Tuner, benchmarker: PlanBenchmarker
) -> Choice:
    """Of the unproven problems, under default schedules. What the budget reaches is final."""
    with Progress() as progress:
        build, default = Build(variants.graph, target, progress), variants.default
        key = build.key(jobs.SplitGraph(variants.graph, target), "timed", tuner.benchmarker.card)
        if (known := build.load(key)) is not None:
            return known
        progress.activity = "timing matmuls against the library"
        search = _ChoiceSearch(variants, build, Search(build, tuner), benchmarker, is_quick=True)
        if not (ranking := search.rank([default, default | {*variants.unproven}])):
            return default
        best, count = ranking[0], min(worker_limit() or 1, _FLIPS_AT_ONCE)
        for first in range(0, len(variants.unproven), count) if variants.unproven[1:] else ():
            batch = variants.unproven[first : first + count]
            if tuner.has_spent(1.0) or (better := search.flip(best, batch)) is None:
                break
            best = better
        build.store(key, best)
        return best


class _ChoiceSearch:
    def __init__(
        self,
        variants: Variants,
        build: Build,
        search: Search,
        benchmarker: PlanBenchmarker,
        is_quick: bool = False,
    ) -> None:
        self._variants, self._target, self._is_quick = variants, build.target, is_quick
        self._reference = variants.default if is_quick else _NONE
        self._search, self._benchmarker = search, benchmarker
        self._parts: dict[Choice, jobs.Parts | None] = {}
        self._plans: dict[Choice, Plan | None] = {}

    def opening(self) -> Choice | None:
        every = frozenset(range(len(self._variants.problems)))
        choices = [self._variants.default, _NONE, every]
        self._fuse(choices)
        if parts := self._parts[every]:
            self._search.tune(parts.kernels, _SCHEDULES_UNTIL)
        ranking = self.rank(choices)
        return ranking[0] if ranking else None

    def flip(self, best: Choice, problems: Sequence[int]) -> Choice | None:
        """Tries each of the problems the other way, and then together those that gained."""
        ranking = self.rank([best, *(best ^ {problem} for problem in problems)])
        if not ranking:
            return None
        joint = best ^ frozenset().union(*(choice ^ best for choice in ranking))
        if joint != ranking[0]:
            ranking = self.rank([ranking[0], joint]) or ranking
        return ranking[0]

    def rank(self, choices: Sequence[Choice]) -> list[Choice] | None:
        self._link([choice for choice in {self._reference, *choices} if choice not in self._plans])
        if (reference := self._plans[self._reference]) is None:
            return None
        labelled = {self._label(choice, choices[0]): choice for choice in choices}
        plans = {label: plan for label, c in labelled.items() if (plan := self._plans[c])}
        ranking = self._benchmarker.faster_plans(reference, plans)
        return None if ranking is None else [labelled[label] for label in ranking]

    def _label(self, choice: Choice, first: Choice) -> str:
        label = f"{len(choice)} of {len(self._variants.problems)} problems generated"
        if len(choice ^ first) == 1:
            (number,) = choice ^ first
            way = "now with" if number in choice else "now without"
            return f"{label}, {way} number {number + 1}, a {self._variants.problems[number].name}"
        return label if choice == first else f"{label}, {len(choice ^ first)} of all changed"

    def _fuse(self, choices: Sequence[Choice]) -> None:
        new = [choice for choice in dict.fromkeys(choices) if choice not in self._parts]
        batch = [jobs.SplitGraph(self._variants.source(choice), self._target) for choice in new]
        self._parts.update(zip(new, self._search.attempt(batch), strict=True))

    def _link(self, choices: Sequence[Choice]) -> None:
        """Makes plans that are only for timing. One that does not compile is None."""
        self._fuse(choices)
        search, fused = self._search, {c: parts for c in choices if (parts := self._parts[c])}
        if not self._is_quick:
            search.tune(kernel for parts in fused.values() for kernel in parts.kernels)
        tuned = {choice: search.tuned(parts) for choice, parts in fused.items()}
        # In one batch, so that every worker is busy.
        search.trial_kernels([kernel for parts in tuned.values() for kernel in parts.kernels])
        links = {}
        for choice, parts in tuned.items():
            kernels = tuple(filter(None, search.trial_kernels(parts.kernels)))
            if len(kernels) == len(parts.kernels):
                links[choice] = jobs.LinkPlan(parts.entry, self._target, kernels)
        self._plans.update(dict.fromkeys(choices))
        self._plans.update(zip(links, search.attempt(list(links.values())), strict=True))

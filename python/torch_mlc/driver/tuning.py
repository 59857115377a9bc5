"""The autotuner's search among schedules. A `Benchmarker` runs them, since that needs torch."""

import logging
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from torch_mlc.driver import jobs
from torch_mlc.driver.build import COUNTERS, Build
from torch_mlc.driver.pool import JobError
from torch_mlc.driver.progress import Progress
from torch_mlc.plan import Kernel, Plan, TensorSpec
from torch_mlc.targets.description import Target

# For each graph. What it does not reach waits for the next process to compile the graph.
BUDGET_SECONDS = 60.0

_LOG = logging.getLogger("torch_mlc.autotune")


class Benchmarker(Protocol):
    card: str
    """Names the hardware on which a winner holds."""

    def judge(
        self,
        kernels: Mapping[str, Kernel],
        buffers: tuple[TensorSpec, ...],
        stored: tuple[int, ...],
        is_matmul: bool,
    ) -> str | None:
        """The label of the winner, which is the first unless another is right and clearly faster.
        None if the trial could not be held."""


class Tuner:
    """What lasts while one graph is tuned. Its budget starts now."""

    def __init__(self, benchmarker: Benchmarker, seconds: float = BUDGET_SECONDS) -> None:
        self.benchmarker, self._seconds, self._start = benchmarker, seconds, time.monotonic()
        self.winners: dict[str, int] = {}
        """For a kernel's digest, a position among its candidates."""

    def has_spent(self, share: float) -> bool:
        return time.monotonic() - self._start > share * self._seconds


def tuned_plan_for(source: bytes, target: Target, tuner: Tuner) -> tuple[Plan, jobs.Schedules]:
    """The plan, and the schedules in it that are not the default."""
    with Progress() as progress:
        build = Build(source, target, progress)
        key = build.key(jobs.SplitGraph(source, target), "tuned", tuner.benchmarker.card)
        if (found := build.load(key)) is None:
            (parts,), search = build.split(source), Search(build, tuner)
            is_complete = search.tune(parts.kernels, until=1.0)
            found = build.link(search.tuned(parts))[0], search.schedules
            if is_complete:
                build.store(key, found)
        build.dump_levels(found[1])
        return found


class Search:
    """Finds the best schedules for kernels, which it knows by their digests."""

    def __init__(self, build: Build, tuner: Tuner) -> None:
        self._build, self._tuner, self._winners = build, tuner, tuner.winners
        self._fields: dict[str, jobs.Candidates] = {}
        self._trials: dict[str, Kernel | None] = {}

    @property
    def schedules(self) -> jobs.Schedules:
        """The winners so far that are not the default."""
        winners = ((field, self._winners.get(digest)) for digest, field in self._fields.items())
        return {field.name: field.schedules[number] for field, number in winners if number}

    def tuned(self, parts: jobs.Parts) -> jobs.Parts:
        """With each kernel under the best schedule that is known."""

        def best(part: jobs.KernelPart) -> jobs.KernelPart:
            number = self._winners.get(part.digest)
            return self._fields[part.digest].parts[number] if number else part

        return jobs.Parts(parts.entry, tuple(map(best, parts.kernels)))

    def tune(self, parts: Iterable[jobs.KernelPart], until: float = -math.inf) -> bool:
        """Looks up the winners, and holds trials for the others `until` that share of the budget
        is spent, largest first. Returns whether every kernel has one."""
        build, distinct = self._build, {part.digest: part for part in parts}
        new = [part for digest, part in distinct.items() if digest not in self._fields]
        listing = [jobs.ListCandidates(part.source, build.target) for part in new]
        build.run(listing, lambda number, found: self._fields.update({new[number].digest: found}))
        for done, digest in enumerate(sorted(distinct, key=lambda d: _rank(self._fields[d]))):
            if digest not in self._winners and (number := self._winner(digest, until)) is not None:
                self._winners[digest] = number
            build.progress.activity = f"tuned {done + 1} of {len(distinct)} kernels"
        return distinct.keys() <= self._winners.keys()

    def trial_kernels(self, parts: Sequence[jobs.KernelPart]) -> list[Kernel | None]:
        """Each part as a kernel that accepts any input, or None if it does not compile."""
        new = list(
            {part.digest: part for part in parts if part.digest not in self._trials}.values()
        )
        built = self.attempt([jobs.BuildTrial(part.source, self._build.target) for part in new])
        for part, trial in zip(new, built, strict=True):
            COUNTERS["kernels_compiled"] += trial is not None
            self._trials[part.digest] = trial and trial.kernel
            if trial and trial.is_final:
                self._build.store(self._build.kernel_key(part), (trial.kernel,))
        return [self._trials[part.digest] for part in parts]

    def attempt(self, batch: Sequence[jobs.Job]) -> list[Any]:
        """The result of each job, or None where it fails."""

        def skip(error: JobError) -> None:
            _LOG.info("a candidate does not compile: %s", error)

        results: list[Any] = [None] * len(batch)
        self._build.run(batch, results.__setitem__, skip)
        return results

    def _winner(self, digest: str, until: float) -> int | None:
        """A position among the candidates, or None if the question is still open."""
        build, field, benchmarker = self._build, self._fields[digest], self._tuner.benchmarker
        if len(field.parts) < 2:
            return 0
        key = build.key(jobs.ListCandidates(digest.encode(), build.target), benchmarker.card)
        if (known := build.load(key)) is not None:
            return known
        if self._tuner.has_spent(until):
            return None
        labels, built = list(map(str, field.schedules)), self.trial_kernels(field.parts)
        if built[0] is None:
            return None  # Building the default in earnest will report why.
        kernels = {label: kernel for label, kernel in zip(labels, built, strict=True) if kernel}
        label = benchmarker.judge(kernels, field.buffers, field.stored, field.is_matmul)
        if label is None:
            return None
        build.store(key, labels.index(label))
        return labels.index(label)


def _rank(field: jobs.Candidates) -> tuple[bool, int]:
    """Matmuls come first, since they have the most to gain."""
    return not field.is_matmul, -sum(buffer.bytes.hint for buffer in field.buffers)

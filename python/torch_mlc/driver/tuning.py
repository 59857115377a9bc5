"""The autotuner's search. A `Referee` runs the candidates, since that needs torch."""

import logging
import time
from collections.abc import Mapping
from typing import Protocol

from torch_mlc.driver import jobs
from torch_mlc.driver.build import COUNTERS, Build
from torch_mlc.driver.pool import JobError
from torch_mlc.driver.progress import Progress
from torch_mlc.ir.schedule import Schedule
from torch_mlc.plan import Kernel, Plan, TensorSpec
from torch_mlc.targets.description import Target

# For each graph. The kernels that it does not reach wait for the next process to compile it.
BUDGET_SECONDS = 60.0

_LOG = logging.getLogger("torch_mlc.autotune")


class Referee(Protocol):
    card: str
    """Names the hardware on which a winner holds."""

    def judge(
        self,
        kernels: Mapping[str, Kernel],
        buffers: tuple[TensorSpec, ...],
        stored: tuple[int, ...],
    ) -> str | None:
        """The label of the winner, which is the first unless another is right and clearly faster.
        None if the trial could not be held."""


def tuned_plan_for(source: bytes, target: Target, referee: Referee) -> tuple[Plan, jobs.Schedules]:
    """The plan, and the schedules in it that are not the default."""
    with Progress() as progress:
        build = Build(source, target, progress)
        key = build.key(jobs.SplitGraph(source, target), "tuned", referee.card)
        plan, schedules = build.load(key) or _Search(build, referee).run(key)
        build.dump_levels(schedules)
        return plan, schedules


class _Search:
    def __init__(self, build: Build, referee: Referee) -> None:
        self._build, self._referee = build, referee

    def run(self, key: str) -> tuple[Plan, jobs.Schedules]:
        build, parts = self._build, self._build.split()
        deadline = time.monotonic() + BUDGET_SECONDS
        fields: dict[jobs.KernelPart, jobs.Candidates] = {}
        listing = [jobs.ListCandidates(part.source, build.target) for part in parts.kernels]
        build.run(listing, lambda number, found: fields.update({parts.kernels[number]: found}))
        winners: dict[jobs.KernelPart, jobs.KernelPart] = {}
        schedules: dict[str, Schedule] = {}
        is_complete = True
        for done, part in enumerate(sorted(parts.kernels, key=lambda p: -_bytes_of(fields[p]))):
            build.progress.activity = f"tuned {done} of {len(fields)} kernels"
            winner = self._winner(part, fields[part], deadline)
            is_complete &= winner is not None
            if winner:
                winners[part] = fields[part].parts[winner]
                schedules[fields[part].name] = fields[part].schedules[winner]
        chosen = tuple(winners.get(part, part) for part in parts.kernels)
        plan = build.link(jobs.Parts(parts.entry, chosen))
        if is_complete:
            build.store(key, (plan, schedules))
        return plan, schedules

    def _winner(self, part: jobs.KernelPart, field: jobs.Candidates, deadline: float) -> int | None:
        """A position among the candidates, or None if the question is still open."""
        if len(field.parts) < 2:
            return 0
        build = self._build
        key = build.key(jobs.ListCandidates(part.digest.encode(), build.target), self._referee.card)
        if (known := build.load(key)) is not None:
            return known
        if time.monotonic() > deadline:
            return None
        labels, built = [str(schedule) for schedule in field.schedules], {}

        def keep(number: int, kernels: tuple[Kernel]) -> None:
            COUNTERS["kernels_compiled"] += 1
            built[number] = kernels[0]

        def skip(error: JobError) -> None:
            _LOG.info("%s: a candidate does not compile: %s", field.name, error)

        build.run([jobs.BuildTrial(each.source, build.target) for each in field.parts], keep, skip)
        if 0 not in built:
            return None  # Building the default in earnest will report why.
        kernels = {labels[number]: built[number] for number in sorted(built)}
        label = self._referee.judge(kernels, field.buffers, field.stored)
        if label is None:
            return None
        build.store(key, labels.index(label))
        return labels.index(label)


def _bytes_of(field: jobs.Candidates) -> int:
    return sum(buffer.bytes.high for buffer in field.buffers)

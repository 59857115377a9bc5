"""From a graph to its plan, unless the cache has that already:

graph --SplitGraph--> each distinct kernel --BuildKernel, in parallel--> binaries
                 +--> the entry function ------------------------------> LinkPlan --> plan
"""

import hashlib
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch_mlc.driver import jobs
from torch_mlc.driver.cache import configured_cache
from torch_mlc.driver.fingerprint import CHANGED, fingerprint
from torch_mlc.driver.pool import POOL, JobError, OnFailure, worker_limit
from torch_mlc.driver.progress import Progress
from torch_mlc.driver.reproducer import report
from torch_mlc.driver.serialization import serialize
from torch_mlc.errors import CompileError
from torch_mlc.plan import Kernel, Plan
from torch_mlc.targets.description import Target

COUNTERS = {"graphs_compiled": 0, "kernels_compiled": 0, "cache_hits": 0}

# A graph this large takes longer to fuse than a worker takes to start, so one for its kernels
# costs no time. GPT-2 is about 40 kB.
_SOURCE_BYTES_PER_WORKER = 4_000
# With fewer, most of the time goes to kernels, which keep all workers busy.
_WORKERS_FOR_TWO_GRAPHS = 4

_FINGERPRINT = fingerprint()


def start_early() -> None:
    """Starts a worker, so that it is ready by the time that tracing has made a graph."""
    POOL.prepare(1)


def load_entry(key: str) -> Any:
    """What `store_entry` was given for a key, by this very compiler."""
    found = configured_cache().load(_entry_key(key))
    COUNTERS["cache_hits"] += found is not None
    return found


def store_entry(key: str, value: Any) -> None:
    if fingerprint() == _FINGERPRINT:
        configured_cache().store(_entry_key(key), value)


def _entry_key(key: str) -> str:
    return hashlib.sha256(f"{_FINGERPRINT} {key}".encode()).hexdigest()


def plan_for(source: bytes, target: Target) -> Plan:
    """Compiles a module at the `torch` or `linalg` level."""
    return plans_for([source], target)[0]


def leaves_workers_idle(sources: Sequence[bytes], target: Target) -> bool:
    """Whether another graph could be compiled beside these in little more time."""
    return worker_limit() >= _WORKERS_FOR_TWO_GRAPHS and not _is_cached(sources, target)


def plans_for_two(
    first: Sequence[bytes], second: Sequence[bytes], target: Target
) -> tuple[list[Plan], list[Plan]]:
    """Side by side, since fusing a graph keeps only one worker busy."""
    are_both_new = not (_is_cached(first, target) or _is_cached(second, target))
    plans = plans_for([*first, *second], target)
    COUNTERS["graphs_compiled"] += are_both_new
    return plans[: len(first)], plans[len(first) :]


def _is_cached(sources: Sequence[bytes], target: Target) -> bool:
    keys = (Build.key(jobs.SplitGraph(source, target)) for source in sources)
    return all(map(configured_cache().has, keys))


def plans_for(sources: Sequence[bytes], target: Target) -> list[Plan]:
    """Compiles one graph for several classes of sizes, side by side."""
    with Progress() as progress:
        for source in sources:
            build = Build(source, target, progress)
            build.dump_levels({})
        keys = {source: build.key(jobs.SplitGraph(source, target)) for source in sources}
        plans = {source: build.load(key) for source, key in keys.items()}
        if missing := [source for source, plan in plans.items() if plan is None]:
            for source, plan in zip(missing, build.link(*build.split(*missing)), strict=True):
                plans[source] = plan
                build.store(keys[source], plan)
        return [plans[source] for source in sources]


def text_at(
    source: bytes, target: Target, level: str, schedules: jobs.Schedules | None = None
) -> str:
    with Progress() as progress:
        job = jobs.PrintLevel(source, target, level, schedules or {})
        return Build(source, target, progress).run_one(job, f"lowering to {level}")


def details_of(
    source: bytes, target: Target, schedules: jobs.Schedules, sizes: tuple[int, ...]
) -> tuple[jobs.GraphDetails, list[jobs.KernelDetails]]:
    with Progress() as progress:
        build, kernels = Build(source, target, progress), dict[int, jobs.KernelDetails]()
        graph = build.run_one(jobs.InspectGraph(source, target, schedules), "inspecting the graph")
        batch = [jobs.InspectKernel(part.source, target, sizes) for part in graph.kernels]
        progress.activity = "inspecting the kernels"
        build.run(batch, kernels.__setitem__)
        return graph, [kernels[number] for number in range(len(batch))]


class Build:
    """The steps of compiling one graph."""

    def __init__(self, source: bytes, target: Target, progress: Progress) -> None:
        self._source, self.target, self.progress = source, target, progress
        self._cache = configured_cache()
        self._is_cacheable = True

    def split(self, *sources: bytes) -> list[jobs.Parts]:
        POOL.prepare(count := len(sources) + sum(map(len, sources)) // _SOURCE_BYTES_PER_WORKER)
        batch: list[jobs.Job] = [jobs.SplitGraph(source, self.target) for source in sources]
        if self.target.is_gpu and not self.target.simulated:
            batch += [jobs.WarmUp(b"", self.target)] * (min(count, len(POOL.workers)) - len(batch))
        results: dict[int, jobs.Parts] = {}
        self.progress.activity = "fusing"
        self.run(batch, results.__setitem__)
        return [results[number] for number in range(len(sources))]

    def link(self, *classes: jobs.Parts) -> list[Plan]:
        built = self._kernels([part for parts in classes for part in parts.kernels])
        batch = [
            jobs.LinkPlan(parts.entry, self.target, sum(map(built.__getitem__, parts.kernels), ()))
            for parts in classes
        ]
        plans: dict[int, Plan] = {}
        self.progress.activity = "planning"
        self.run(batch, plans.__setitem__)
        COUNTERS["graphs_compiled"] += 1
        return [plans[number] for number in range(len(classes))]

    def _kernels(
        self, parts: Sequence[jobs.KernelPart]
    ) -> dict[jobs.KernelPart, tuple[Kernel, ...]]:
        keys = {part: self.kernel_key(part) for part in parts}
        built = {part: found for part in parts if (found := self.load(keys[part])) is not None}
        # The largest go first, so that no worker starts a long job as the others finish.
        missing = sorted(keys.keys() - built.keys(), key=lambda part: -len(part.source))

        def show_count() -> None:
            self.progress.activity = f"compiled {len(built)} of {len(parts)} kernels"

        def keep(number: int, kernels: tuple[Kernel, ...]) -> None:
            built[missing[number]] = kernels
            COUNTERS["kernels_compiled"] += 1
            self.store(keys[missing[number]], kernels)
            show_count()

        show_count()
        self.run([jobs.BuildKernel(part.source, self.target) for part in missing], keep)
        return built

    def dump_levels(self, schedules: jobs.Schedules) -> None:
        if not (setting := os.environ.get("MLC_DUMP_DIR")):
            return
        digest = hashlib.sha256(self._source).hexdigest()
        folder = Path(setting).absolute() / f"graph-{digest[:10]}-{self.target.name}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CompileError(f"MLC_DUMP_DIR: cannot make {folder}: {error.strerror}") from None
        job = jobs.DumpLevels(self._source, self.target, str(folder), schedules)
        self.run_one(job, "dumping the IR")

    def run_one(self, job: jobs.Job, activity: str) -> Any:
        results: list[Any] = []
        self.progress.activity = activity
        self.run([job], lambda _, result: results.append(result))
        return results[0]

    def run(
        self,
        batch: Sequence[jobs.Job],
        keep: Callable[[int, Any], None],
        on_failure: OnFailure | None = None,
    ) -> None:
        def on_result(number: int, result: Any, made_by: str) -> None:
            # A worker that started after an edit or an upgrade is not the compiler that keys name.
            if made_by != _FINGERPRINT and self._is_cacheable:
                self._is_cacheable = False
                warnings.warn(f"{CHANGED}, so nothing is cached until it restarts", stacklevel=1)
            keep(number, result)

        try:
            POOL.run(batch, on_result, on_failure, self.progress.tick)
        except JobError as error:
            raise report(error) from None

    @staticmethod
    def key(job: jobs.Job, *context: str) -> str:
        return hashlib.sha256(serialize((_FINGERPRINT, job, context))).hexdigest()

    def kernel_key(self, part: jobs.KernelPart) -> str:
        return self.key(jobs.BuildKernel(part.digest.encode(), self.target))

    def load(self, key: str) -> Any:
        found = self._cache.load(key)
        COUNTERS["cache_hits"] += found is not None
        return found

    def store(self, key: str, value: Any) -> None:
        if self._is_cacheable:
            self._cache.store(key, value)

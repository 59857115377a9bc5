"""Random schedules, which reach tilings and layouts that the heuristics never choose."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from torch_mlc import compiler, pipeline
from torch_mlc.analysis.kernel import FusedKernel
from torch_mlc.analysis.reductions import combiner_of
from torch_mlc.frontend import compiled_graph
from torch_mlc.ir.context import mlir_context, print_module
from torch_mlc.ir.module import SCHEDULE, fused_kernels
from torch_mlc.ir.schedule import Schedule
from torch_mlc.plan import Plan
from torch_mlc.targets.description import Target

# These keep compiling and simulating quick.
_MOST_ELEMENTS, _MOST_STEPS = 16, 64


@contextmanager
def random_schedules(seed: int | None) -> Iterator[None]:
    """Whatever is compiled meanwhile has its `fused` level edited, as a person might edit it."""
    plan_for = compiled_graph.plan_for  # type: ignore[attr-defined]

    def rescheduled(source: bytes, target: Target) -> Plan:
        with mlir_context():
            module = compiler.parse(source)
            pipeline.lower(module, target, "fused")
            for function in fused_kernels(module):
                if schedule := _draw(random.Random(seed), FusedKernel(function), target):
                    function.attributes[SCHEDULE] = schedule.attribute()
            edited = print_module(module, locations=True)
        return plan_for(edited.encode(), target)

    with mock.patch.object(compiled_graph, "plan_for", plan_for if seed is None else rescheduled):
        yield


def _draw(rng: random.Random, kernel: FusedKernel, target: Target) -> Schedule | None:
    reductions = [anchor for anchor in kernel.anchors.values() if anchor.reduces]
    in_order = any(combiner_of(anchor.value) is None for anchor in reductions)
    is_free = (kernel.rows != 1, kernel.columns != 1 and not in_order)
    for _ in range(100):
        threads, vector, repeats = (
            tuple(rng.choice(choices) if free else 1 for free in is_free)
            for choices in (
                [1 << n for n in range(11)] if target.is_gpu else [1],
                (1, 2, 4, 8),
                (1, 1, 2, 3),
            )
        )
        tile = tuple(map(math.prod, zip(threads, vector, repeats, strict=True)))
        if (
            math.prod(threads) <= target.max_threads_per_block
            and math.prod(vector + repeats) <= _MOST_ELEMENTS
            and (not reductions or kernel.columns.high <= _MOST_STEPS * tile[1])
            and kernel.rows.high * tile[1] <= 1 << 20
        ):
            return Schedule(tile, threads, vector)
    return None

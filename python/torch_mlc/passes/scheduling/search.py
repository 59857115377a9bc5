"""Finds the form of a kernel's domain, and its schedule, that the cost model favours."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from torch_mlc.analysis.kernel.jams import jammed
from torch_mlc.analysis.kernel.summary import Summary
from torch_mlc.indexing import Expr, dense_strides
from torch_mlc.ir.schedule import Schedule
from torch_mlc.passes.scheduling.domain_folding import cpu_width, folded, widths_of
from torch_mlc.passes.scheduling.kernel_costs import (
    kernel_cycles,
    least_cycles,
    memory_cycles,
    usage_cycles,
)
from torch_mlc.passes.scheduling.kernel_usage import usage_of
from torch_mlc.passes.scheduling.schedules import MAX_UNROLLED, schedules_for
from torch_mlc.targets.description import Target

# Estimates that are closer than this are a tie, which the usual schedule wins.
TIE, _TRANSPOSING_TIE, _MERGING_TIE, _NOISE = 1.15, 1.1, 1.1, 0.04
_MAX_CANDIDATES, _MIN_POINTS, _LIGHT_INSTRUCTIONS = 12, 1 << 16, 12
_PATCHES = ((1, 4), (2, 4), (1, 8), (4, 4), (2, 8), (2, 2), (1, 2))
# Where a window slides along the innermost axis, a thread has no vector, and so room for more.
_LARGE_PATCHES = ((8, 2), (8, 4), (1, 16))


class Choice(NamedTuple):
    """`kernel` is the summary once it has been folded or jammed."""

    kernel: Summary
    schedule: Schedule
    cycles: float


@lru_cache(maxsize=2048)
def best_choice(kernel: Summary, target: Target) -> Choice:
    if not target.is_gpu:
        kernel = folded(kernel, width) if (width := cpu_width(kernel, target)) else kernel
        return Choice(kernel, next(schedules_for(kernel, target)), 0)
    usual = next(schedules_for(kernel, target))
    usage = usage_of(kernel, usual, target)
    first, costs = Choice(kernel, usual, usage_cycles(usage, target)), target.costs
    least = memory_cycles(usage.memory_bytes, usage.footprint, target)
    limit = costs.launch_cycles + max(least, costs.latency_cycles)
    is_trusted = kernel.rows.hint * kernel.columns.hint < _MIN_POINTS or _is_contiguous(kernel)

    def is_tied(cycles: float) -> bool:
        """Dependent launch, which is not modelled, hides much of a small kernel's waits."""
        margin = (TIE - 1) * cycles + costs.launch_cycles if is_trusted else _NOISE * cycles
        return first.cycles <= cycles + max(margin, costs.launch_cycles / 4)

    # Most kernels are at the limit already, and need no search.
    if is_tied(limit) or kernel.is_bundled:
        return first
    best = first
    for _, form in itertools.groupby(all_choices(kernel, target), itemgetter(0)):
        best = min(best, _best_of_form([*form]), key=lambda choice: choice.cycles)
        if best.cycles <= (1 + _NOISE) * limit:
            break
    return first if is_tied(best.cycles) else best


def is_slower(kernel: Summary, others: Sequence[Summary], target: Target) -> bool:
    """Than the others together, each under its best schedule. Bounds mostly spare the searches."""
    least = sum(least_cycles(other, target) for other in others)
    if _usual_cycles(kernel, target) <= least:
        return False
    own = best_choice(kernel, target).cycles
    # The next merge may pay only after this one, so a near thing goes to the one kernel.
    if kernel.totals and all(len(pattern.shifts) == 1 for pattern in kernel.patterns):
        own /= _MERGING_TIE
    return own > least and own > sum(best_choice(other, target).cycles for other in others)


@lru_cache(maxsize=2048)
def _usual_cycles(kernel: Summary, target: Target) -> float:
    return kernel_cycles(kernel, next(schedules_for(kernel, target)), target)


def _best_of_form(choices: list[Choice]) -> Choice:
    """Transpositions that the model cannot tell apart differ by a few per cent on a card. But the
    usual one gives a thread so many elements that it suits only light work."""
    usual, best = choices[0], min(choices, key=lambda choice: choice.cycles)
    kernel = usual.kernel
    runs_down = (
        p.step(kernel.row) == 1 and p.step(kernel.column).high > 1 for p in kernel.patterns
    )
    is_light = not kernel.totals and kernel.instructions <= _LIGHT_INSTRUCTIONS
    is_near = is_light and any(runs_down) and usual.cycles < _TRANSPOSING_TIE * best.cycles
    return usual._replace(cycles=best.cycles) if is_near else best


def _is_contiguous(kernel: Summary) -> bool:
    """Whether it is of the kinds on which the usual schedules have been timed."""
    streams = [pattern for pattern in kernel.patterns if pattern.streams]
    # Taken flat, a vector may span two rows, so that each element loads its own row's operands.
    along = kernel.row, kernel.rows, 4
    others = (p for p in kernel.patterns if kernel.columns == 1 and not p.streams)
    if not all(p.is_uniform(*along) or p.start_of_run(*along) is not None for p in others):
        return False
    # A column that is read again may be better held.
    axes = [kernel.column] if kernel.rereads_rows else [kernel.row, kernel.column]
    return all(len(pattern.shifts) == 1 for pattern in streams) and any(
        all(pattern.step(axis) == 1 for pattern in streams) for axis in axes
    )


def all_choices(kernel: Summary, target: Target) -> Iterator[Choice]:
    folds = (folded(kernel, width) for width in widths_of(kernel))
    jams = (jammed(kernel, counts) for counts in dict.fromkeys(_jams(kernel)) if kernel.can_jam)
    for form in itertools.chain([kernel], folds, jams):
        for schedule in schedules_for(form, target):
            yield Choice(form, schedule, kernel_cycles(form, schedule, target))


def candidate_schedules(kernel: Summary, target: Target) -> list[Schedule]:
    """Those that are worth timing, in the form that the kernel has."""
    found = list(schedules_for(kernel, target))
    if target.is_gpu:
        found.sort(key=lambda schedule: kernel_cycles(kernel, schedule, target))
    return found[:_MAX_CANDIDATES]


def _jams(kernel: Summary) -> Iterator[tuple[int, ...]]:
    """Along the last two axes in which a stencil's windows overlap. Where one is the innermost,
    neighbouring threads already share those loads, and the axis before it is tried alone too."""
    sliding = [axis for axis in range(len(kernel.axes)) if _overlaps_along(kernel, axis)]
    is_innermost = [axis for axis in sliding if dense_strides(kernel.axes)[axis] == 1]
    groups = [sliding[-2:], *[sliding[-2:-1]] * len(is_innermost)]
    patches = _PATCHES + _LARGE_PATCHES * len(is_innermost)
    for axes, patch in itertools.product(filter(None, groups), patches):
        wanted = dict(zip(axes[::-1], patch[::-1], strict=False))
        counts = tuple(_fitted(size, wanted.get(a, 1)) for a, size in enumerate(kernel.axes))
        if 1 < math.prod(counts) <= MAX_UNROLLED // max(kernel.instructions, 1):
            yield counts


def _overlaps_along(kernel: Summary, axis: int) -> bool:
    """A transposed convolution's window may stay for one step, and move with the second."""
    stride = dense_strides(kernel.axes)[axis].hint
    steps = [n * stride for n in range(min(kernel.axes[axis].hint, 3))]
    for pattern in (p for p in kernel.patterns if len(p.shifts) > 1):
        here, *later = pattern.offset.sampled(dict.fromkeys(kernel.row.leaves, steps), len(steps))
        moved = next((there - here for there in later if there != here), 0)
        if moved and {n + moved for n in pattern.shifts} & {*pattern.shifts}:
            return True
    return False


def _fitted(size: Expr, wanted: int) -> int:
    """A count near the one wanted that leaves the least of the last patch outside."""
    counts = range(min(wanted, size.hint), min(wanted, size.hint) * 3 // 4 - 1, -1)
    return min((n for n in counts if n), key=lambda n: -size.hint % n / size.hint + 0.2 / n)

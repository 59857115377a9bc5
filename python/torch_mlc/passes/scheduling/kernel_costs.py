"""Estimates the clock cycles of a GPU kernel with no matmul. Fusion, the splitting of reductions
and the choice of schedules all ask this.

A kernel takes about as long as the busiest of the units that it uses: memory, the L2 cache, the L1
cache and the schedulers. With too few warps to hide them, its waits take longer still.
`tools/fit_costs.py` fits the target's `Costs` on a card.
"""

from torch_mlc.analysis.kernel.summary import Summary
from torch_mlc.indexing import ceil_div
from torch_mlc.ir.schedule import Schedule
from torch_mlc.passes.scheduling.kernel_usage import SECTOR, Usage, touched_bytes, usage_of
from torch_mlc.targets.description import Target

_SOFTNESS = 3.0
_SCHEDULERS = 4


def kernel_cycles(kernel: Summary, schedule: Schedule, target: Target) -> float:
    return usage_cycles(usage_of(kernel, schedule, target), target)


def least_cycles(kernel: Summary, target: Target) -> float:
    """What no schedule can beat."""
    footprint, costs = sum(touched_bytes(kernel).values()), target.costs
    return costs.launch_cycles + max(
        memory_cycles(footprint, footprint, target), costs.latency_cycles
    )


def usage_cycles(usage: Usage, target: Target) -> float:
    # A soft maximum, since these never overlap perfectly.
    busiest = sum(part**_SOFTNESS for part in bounds(usage, target).values()) ** (1 / _SOFTNESS)
    return float(target.costs.launch_cycles + busiest)


def bounds(usage: Usage, target: Target) -> dict[str, float]:
    """The cycles that each unit would take if nothing else counted."""
    costs, turns = target.costs, ceil_div(usage.blocks, target.processors)
    traffic = usage.sectors * SECTOR + usage.lines * costs.line_bytes
    traffic += usage.stored_lines * costs.store_bytes + usage.partial * costs.partial_bytes
    traffic += usage.atomics * costs.atomic_bytes
    waits = usage.trips * costs.latency_cycles + usage.barriers * costs.barrier_cycles
    lone_block = waits + usage.instructions * costs.lone_warp_centicycles / 100
    issued = usage.instructions * usage.warps / _SCHEDULERS
    unused = usage.unread * costs.unread_percent + usage.unwritten * costs.unwritten_percent
    moved = usage.memory_bytes + usage.blocks * unused / 100
    return {
        "memory": memory_cycles(moved, usage.footprint, target),
        "L2": traffic * max(usage.blocks / costs.cache_bytes, turns / costs.fetch_bytes),
        "shared sectors": usage.blocks * usage.crowded * costs.crowded_centicycles / 100,
        "L1": turns * usage.wavefronts * costs.wavefront_centicycles / 100,
        "instructions": turns * issued * (1 + usage.code / costs.code_instructions),
        "latency": ceil_div(turns, usage.resident) * lone_block,
        "blocks": usage.blocks * costs.block_centicycles / 100,
    }


def memory_cycles(moved: float, footprint: float, target: Target) -> float:
    """Of a small footprint, much is still in the L2 cache."""
    missed = min(0.5 + 0.5 * footprint / target.costs.cache_capacity, 1)
    return moved * missed / target.costs.memory_bytes

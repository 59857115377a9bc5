"""What a kernel may load before its PDL wait for the kernels ahead of it.

A kernel lets the next one start only once its own wait is over. So all that can still be running
is the step just before, and if that is a kernel of the plan, it is known what it writes. An
independent matmul lets the next start at once, so a run of those counts as one step.
"""

from collections.abc import Sequence
from itertools import pairwise

from torch_mlir import ir

from torch_mlc.analysis.kernel.gemv import gemv_vector
from torch_mlc.analysis.memory import memory_root
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import product
from torch_mlc.ir.operands import named
from torch_mlc.passes.fusion.nodes import Node

# The result of a matmul that moves up lives for longer.
_MAX_OVERTAKEN, _FEW_RESULTS = 2, 1 << 20
# A few SMs take microseconds to read so many sums.
_MANY_SUMS = 1 << 18


def with_matmuls_together(schedule: Sequence[Node]) -> list[Node]:
    """A small matmul moves up to the one before it, if it needs nothing that lies between."""
    order: list[Node] = []
    for node in schedule:
        place, nearby = len(order), order[-_MAX_OVERTAKEN - 1 :]
        is_small = _is_matmul(node) and all(
            product(a.shape).hint <= _FEW_RESULTS for a in node.anchors
        )
        for distance, other in enumerate(reversed(nearby) if is_small else ()):
            if other in node.inputs or other.call is not None:
                break
            if _is_matmul(other):
                place -= distance
                break
        order.insert(place, node)
    return order


def _is_matmul(node: Node) -> bool:
    return any(anchor.is_matmul for anchor in node.anchors)


def independent_matmuls(schedule: Sequence[Node]) -> set[Node]:
    """Those that follow other matmuls and need nothing of theirs, as the keys' does the queries'.
    Any other kernel may be empty, and then is not launched, so it does not start such a run."""
    found: set[Node] = set()
    run: list[Node] = []
    for node in schedule:
        if _is_matmul(node) and run and node.inputs.isdisjoint(run):
            found.add(node)
        else:
            run.clear()
        run = [*run, node] if _is_matmul(node) and not node.writes else []
    return found


def holding_back(schedule: Sequence[Node], independent: set[Node]) -> set[Node]:
    """The matmuls that should not let the next kernel start early. Blocks of packed weights fill
    all but a few SMs, so that kernel's blocks would all be placed on those few."""
    return {
        node
        for node, following in pairwise(schedule)
        if following not in independent
        and any(a.is_packed and product(a.shape).hint >= _MANY_SUMS for a in node.anchors)
    }


def pdl_safe_inputs(schedule: Sequence[Node], shapes: Shapes) -> dict[Node, set[ir.Value]]:
    """For each kernel that multiplies by a vector. It gains only after another such kernel, whose
    last blocks leave memory idle. A short kernel's few loads would queue behind the weights."""
    changed = {memory_root(named(write).destination) for node in schedule for write in node.writes}
    changed |= {
        memory_root(named(a.op).destination) for n in schedule for a in n.anchors if a.scatters
    }
    pdl_safe: dict[Node, set[ir.Value]] = {}
    for previous, node in pairwise([None, *schedule]):
        if node and any(a.reduces and gemv_vector(a.op, shapes) is not None for a in node.anchors):
            roots = {value: memory_root(value) for a in node.anchors for value, _ in a.reads}
            pdl_safe[node] = {
                value
                for value, root in roots.items()
                if previous in pdl_safe
                and isinstance(root, ir.BlockArgument)
                and root not in changed
            }
    return pdl_safe

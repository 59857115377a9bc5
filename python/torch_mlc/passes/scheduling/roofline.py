"""How much a kernel moves and computes, which places it on a roofline."""

from collections import Counter
from collections.abc import Sequence

from torch_mlc.analysis.kernel.anchors import Anchor
from torch_mlc.analysis.kernel.fused_kernel import FusedKernel
from torch_mlc.indexing import product
from torch_mlc.ir.rewriting import body, operations
from torch_mlc.passes.scheduling.attention_problem import attention_parts
from torch_mlc.plan import ITEMSIZES


def work_of(
    kernel: FusedKernel, anchors: Sequence[Anchor], sizes: Sequence[int]
) -> tuple[int, int]:
    """The bytes that must cross to or from memory at least once, and the arithmetic operations."""
    touched, total = Counter[int](), 0
    for anchor in anchors:
        points = product(anchor.space).evaluate(sizes)
        for value, _ in anchor.reads:
            if value in kernel.inputs:
                touched[kernel.inputs.index(value)] += points
        if not anchor.is_matmul:
            ops = (inner for op in anchor.folded if op.regions for inner in operations(body(op)))
            total += points * sum(op.name.startswith(("arith.", "math.")) for op in ops)
    for store in kernel.stores:
        touched[store.buffer] += product(store.anchor.shape).evaluate(sizes)
    for matmul in {anchor.op: anchor for anchor in kernel.matmuls}.values():
        batch, rows, columns, k = (size.evaluate(sizes) for size in matmul.space)
        total += 2 * batch * rows * k * columns
    if kernel.matmuls and kernel.matmuls[0].is_attention:
        total += 2 * batch * rows * k * sum(s.head for s in attention_parts(kernel).scores.values())
    specs = [(kernel.buffers[buffer], count) for buffer, count in touched.items()]
    moved = sum(min(n, s.span.evaluate(sizes)) * ITEMSIZES[s.dtype] for s, n in specs)
    return moved, total

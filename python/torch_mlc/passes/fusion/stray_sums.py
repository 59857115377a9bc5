"""Only a matmul's kernel can compute `mlc.band_sums`. Any other becomes a plain reduction."""

from torch_mlir import ir

from torch_mlc.indexing import as_expr
from torch_mlc.ir import graph_builder
from torch_mlc.ir.module import BAND_ROWS
from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import replace
from torch_mlc.passes.fusion.groups import FusionGroups


def expand_stray_sums(groups: FusionGroups) -> bool:
    """Whether it has changed the IR, after which the groups are out of date."""
    nodes = (n for n in groups.schedule() if not any(anchor.is_matmul for anchor in n.anchors))
    stray = [anchor.op for node in nodes for anchor in node.anchors if anchor.sums_bands]
    sizes, spaces = groups.shapes.sizes, [groups.shapes.of(op.result) for op in stray]
    for op, shape in zip(stray, spaces, strict=True):
        space = (*shape, as_expr(BAND_ROWS))
        with ir.InsertionPoint(op), op.location:
            terms = graph_builder.view(
                named(op).terms, space, lambda i: [i[0] * BAND_ROWS + i[2], i[1]], sizes
            )
            replace(op, [graph_builder.reduce_last("arith.addf", 0, terms, space, sizes)])
    return bool(stray)

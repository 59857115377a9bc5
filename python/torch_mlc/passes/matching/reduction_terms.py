"""What a reduction combines, for the passes that take it apart."""

from torch_mlir import ir

from torch_mlc.analysis.accesses import Read, loop_index, payload_slice
from torch_mlc.analysis.kernel.anchors import Anchor
from torch_mlc.analysis.reductions import Combiner, combiner_of
from torch_mlc.analysis.scalar_trees import Term, Terms
from torch_mlc.analysis.shapes import Shapes, indexing_maps
from torch_mlc.indexing import identity_index
from torch_mlc.ir import builder, graph_builder
from torch_mlc.ir.buffers import tensor_type
from torch_mlc.ir.rewriting import body, clone


def contribution_of(anchor: Anchor, shapes: Shapes) -> tuple[Combiner, Term]:
    combiner = combiner_of(anchor.value)
    assert combiner is not None
    loops = loop_index(anchor.value, identity_index(anchor.space))
    return combiner, Terms(shapes).inside(combiner.contribution, loops)


def deviation_of(anchor: Anchor, shapes: Shapes) -> tuple[Read, Read] | None:
    """`x` and `m`, if it sums `(x - m) * (x - m)` in f32 or wider and `m` is one number a
    result."""
    combiner, square = contribution_of(anchor, shapes)
    if combiner.name != "arith.addf" or square.name != "arith.mulf" or square.type.width < 32:
        return None
    gap, other = square.operands
    if gap is not other or gap.name != "arith.subf":
        return None
    x, centre = (operand.place for operand in gap.operands)
    reduced = identity_index(anchor.space)[len(anchor.shape) :]
    if x is None or centre is None or any(i.depends_on(a) for i in centre[1] for a in reduced):
        return None
    return x, centre


def terms_of(anchor: Anchor, shapes: Shapes) -> Read:
    """What it combines at each point of its space. A new op computes that, if none does yet."""
    combiner, term = contribution_of(anchor, shapes)
    point = loop_index(anchor.value, identity_index(anchor.space))
    return term.place or (_computed_terms(anchor, combiner, shapes), point)


def _computed_terms(anchor: Anchor, combiner: Combiner, shapes: Shapes) -> ir.Value:
    op, loops = anchor.op, shapes.loops(anchor.op)
    count, type_ = (
        len(op.operands) - len(op.results),
        tensor_type(loops, combiner.contribution.type),
    )
    maps = [*indexing_maps(op)[:count], ir.AffineMap.get_identity(len(loops))]
    empty = graph_builder.empty_tensor(type_, loops, shapes.sizes)
    terms, block = builder.generic(list(op.operands)[:count], [empty], maps)
    mapping = dict(zip(list(body(op).arguments)[:count], block.arguments, strict=False))
    with ir.InsertionPoint(block):
        for inner in payload_slice(op, [combiner.contribution])[0]:
            clone(inner, mapping)
        builder.create("linalg.yield", [mapping.get(combiner.contribution, combiner.contribution)])
    return terms.result

"""Stores to addresses that depend on data, an element at a time."""

from torch_mlir import ir

from torch_mlc.distribution import vectors
from torch_mlc.distribution.thread import Thread
from torch_mlc.ir import builder

# The numbers of `arith`'s atomic kinds.
_ADD_FLOAT, _ADD_INTEGER, _OR = 0, 1, 14


def store_at(op: ir.Operation, thread: Thread) -> None:
    data, buffer, offsets = (thread.values[operand] for operand in op.operands)
    tile, element = op.operands[0].type, buffer.type.element_type
    kind = _ADD_FLOAT if isinstance(element, ir.FloatType) else _ADD_INTEGER
    if element != tile.element_type:
        data, kind = builder.cast("arith.extui", data, element), _OR
    is_owner = thread.indices.holds(thread.owner_guards(tile))
    for position in range(vectors.length_of(data)):
        offset = vectors.element_at(offsets, position)
        is_inside = builder.compare("sge", offset, builder.constant(offset.type, 0))
        with builder.only_if(builder.value("arith.andi", [is_owner, is_inside])):
            place = [buffer, builder.cast("arith.index_cast", offset, ir.IndexType.get())]
            if op.attributes["combine"].value == "add":
                operands = [vectors.element_at(data, position), *place]
                builder.value("memref.atomic_rmw", operands, kind=builder.integer_attr(kind))
            else:
                attributes = {
                    "alignment": builder.integer_attr(element.width // 8),
                    "mlc.unordered": ir.UnitAttr.get(),  # Threads may write to one address.
                }
                operands = [vectors.pick(data, [position]), *place]
                builder.create("vector.store", operands, [], attributes)

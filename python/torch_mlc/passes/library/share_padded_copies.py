"""Lets a copy that was padded for a library be the only copy."""

from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.analysis.accesses import is_reduction
from torch_mlc.analysis.operands import through_views
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import (
    Expr,
    Index,
    Shape,
    delinearize,
    dense_strides,
    identity_index,
    linearize,
    product,
)
from torch_mlc.ir import graph_builder
from torch_mlc.ir.library import BORROWS, MUTATES
from torch_mlc.ir.module import callee_name, entry_function, functions
from torch_mlc.ir.operands import named
from torch_mlc.ir.passes import Pass
from torch_mlc.ir.rewriting import body, erase_unused, operations, produced_by, users
from torch_mlc.passes.library.buffers import users_through_aliases


@dataclass(frozen=True)
class SharePaddedCopies(Pass):
    """Has the other users of a computed value read it from its padded copy.

        %p = mlc.materialize(padded view of %x)          %p = mlc.materialize(padded view of %x)
        call @mm(%p, %w); sum of %x                ->    call @mm(%p, %w); sum of (view of %p)

    Otherwise the value would be stored, and then copied. It does so only where nothing but
    library calls that leave the copy alone are given it.
    """

    name = "mlc-share-padded-copies"

    def run(self, module: ir.Module) -> None:
        entry, callees = entry_function(module), functions(module)
        copies = [op for op in operations(body(entry)) if _pads(op) and _is_only_read(op, callees)]
        if copies:
            shapes = Shapes(entry)
            for copy in copies:
                _share(copy, shapes)
            erase_unused(body(entry), ["mlc.view"])


def _pads(op: ir.Operation) -> bool:
    view = produced_by(named(op).source, "mlc.view") if op.name == "mlc.materialize" else None
    return view is not None and "padded" in view.attributes


def _is_only_read(copy: ir.Operation, callees: dict[str, ir.Operation]) -> bool:
    readers = [*users_through_aliases(copy.result)]
    flags = [callees[callee_name(op)].attributes for op in readers if op.name == "func.call"]
    return len(flags) == len(readers) and all(BORROWS in f and MUTATES not in f for f in flags)


def _share(copy: ir.Operation, shapes: Shapes) -> None:
    padded, sizes = shapes.of(copy.result), shapes.sizes
    _, inner, *_ = through_views(named(copy).source, identity_index(padded), shapes)
    if inner.place != identity_index(padded):
        return
    part = shapes.of(inner.value)
    levels = [*through_views(inner.value, identity_index(part), shapes)]
    (value, place, guards), op = levels[-1], produced_by(levels[-1].value, "linalg.generic")
    own = shapes.of(value)
    is_whole = not guards and product(own) == product(part)
    is_reshaped = is_whole and _position(place, own) == _position(identity_index(part), part)
    is_padding = all(
        (wide - size).is_nonnegative() for wide, size in zip(padded, part, strict=True)
    )
    is_shared = any(len(users(level.value)) > 1 for level in levels)
    if op is None or is_reduction(op) or not (is_reshaped and is_padding and is_shared):
        return
    copy.move_after(op)
    with ir.InsertionPoint(copy), copy.location:
        reshaped = graph_builder.view(
            value, part, lambda i: delinearize(_position(i, part), own), sizes
        )
        named(copy).source = graph_builder.pad_end(reshaped, padded, sizes)
    with ir.InsertionPoint.after(copy), op.location:
        stored = graph_builder.view(
            copy.result, own, lambda i: delinearize(_position(i, own), part), sizes
        )
    value.replace_all_uses_except(stored, reshaped.owner.operation)


def _position(index: Index, shape: Shape) -> Expr:
    return linearize(index, dense_strides(shape))

"""Creating ops on whole tensors, whose sizes may be symbolic.

`sizes` is always the enclosing function's `index` arguments, for which the symbols stand.
"""

from collections.abc import Callable, Sequence

from torch_mlir import ir

from torch_mlc.indexing import Expr, Index, Shape, Symbol, identity_index
from torch_mlc.ir import builder
from torch_mlc.ir.buffers import buffer_attr, tensor_type
from torch_mlc.ir.maps import map_attr
from torch_mlc.ir.symbols import size_symbols
from torch_mlc.plan import TensorSpec


def size_value(size: Expr, sizes: Sequence[ir.Value]) -> ir.Value:
    if size.constant is not None:
        return builder.constant(ir.IndexType.get(), size.constant)
    affine_map = map_attr([size], (), size_symbols(len(sizes)))
    return builder.value("affine.apply", sizes, ir.IndexType.get(), map=affine_map)


def empty_tensor(type_: ir.Type, shape: Shape, sizes: Sequence[ir.Value]) -> ir.Value:
    dynamic = [size_value(s, sizes) for i, s in enumerate(shape) if type_.is_dynamic_dim(i)]
    return builder.value("tensor.empty", dynamic, type_)


def view(
    source: ir.Value,
    shape: Shape,
    index: Callable[[Index], Sequence[Expr]],
    sizes: Sequence[ir.Value],
    *,
    padded: bool = False,
    type_: ir.Type | None = None,
) -> ir.Value:
    dims = identity_index(shape)
    indices = index(dims)
    if not any(isinstance(leaf, Symbol) for expr in (*shape, *indices) for leaf in expr.leaves):
        sizes = []
    symbols = size_symbols(len(sizes))
    attributes = {"map": map_attr(indices, dims, symbols), "shape": map_attr(shape, (), symbols)}
    if padded:
        attributes["padded"] = ir.UnitAttr.get()
    result = tensor_type(shape, source.type.element_type) if type_ is None else type_
    return builder.segmented("mlc.view", [[source], sizes], [result], attributes).result


def splat(number: float, element: ir.Type, shape: Shape, sizes: Sequence[ir.Value]) -> ir.Value:
    """A constant must have a static type, so one of symbolic sizes is a view."""
    if (type_ := tensor_type(shape, element)).has_static_shape:
        return builder.constant(type_, number)
    return view(builder.constant(tensor_type((), element), number), shape, lambda _: (), sizes)


def pointwise(
    inputs: Sequence[ir.Value],
    type_: ir.Type,
    shape: Shape,
    sizes: Sequence[ir.Value],
    compute: Callable[..., ir.Value],
) -> ir.Value:
    """A `linalg.generic` whose body is `compute` of one element of each input."""
    maps = [ir.AffineMap.get_identity(len(shape))] * (len(inputs) + 1)
    op, block = builder.generic(inputs, [empty_tensor(type_, shape, sizes)], maps)
    with ir.InsertionPoint(block):
        builder.create("linalg.yield", [compute(*list(block.arguments)[:-1])])
    return op.result


def loop_position(axis: int) -> ir.Value:
    return builder.value("linalg.index", [], ir.IndexType.get(), dim=builder.integer_attr(axis))


def materialize(source: ir.Value, spec: TensorSpec) -> ir.Value:
    return builder.value("mlc.materialize", [source], buffer=buffer_attr(spec))

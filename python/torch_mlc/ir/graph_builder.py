"""Creating ops on whole tensors, whose sizes may be symbolic.

`sizes` is always the enclosing function's `index` arguments, for which the symbols stand.
"""

from collections.abc import Callable, Sequence

from torch_mlir import ir

from torch_mlc.indexing import ZERO, Expr, Index, Shape, Symbol, as_expr, identity_index
from torch_mlc.ir import builder
from torch_mlc.ir.buffers import buffer_attr, compute_type, tensor_type
from torch_mlc.ir.maps import map_attr, symbols_of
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


def index_at(index: Expr, point: Index, sizes: Sequence[ir.Value]) -> ir.Value:
    """In a generic's body, the value of an expression of `point`, which is its loops."""
    loops, symbols = [*map(loop_position, range(len(point)))], symbols_of(index)
    operands = [*loops, *sizes[: len(symbols)]]
    return builder.value("affine.apply", operands, map=map_attr([index], point, symbols))


def materialize(source: ir.Value, spec: TensorSpec) -> ir.Value:
    return builder.value("mlc.materialize", [source], buffer=buffer_attr(spec))


def pad_end(source: ir.Value, shape: Shape, sizes: Sequence[ir.Value]) -> ir.Value:
    """The source in a larger shape, with zeros after it along each axis."""
    return view(source, shape, lambda point: point, sizes, padded=True)


def pad(
    source: ir.Value, own: Shape, first: int, margins: Sequence[int], sizes: Sequence[ir.Value]
) -> ir.Value:
    """From its `own` shape, with zeros on both sides of the axes from `first` on."""
    if not any(margins):
        return source
    margins = (*[0] * first, *margins, *[0] * (len(own) - first - len(margins)))
    shape = tuple(size + 2 * margin for size, margin in zip(own, margins, strict=True))

    def inside(point: Index) -> list[Expr]:
        return [i - margin for i, margin in zip(point, margins, strict=True)]

    return view(source, shape, inside, sizes, padded=True)


def broadcast(source: ir.Value, own: Shape, shape: Shape, sizes: Sequence[ir.Value]) -> ir.Value:
    """From its `own` shape, by NumPy's rule."""
    if own == shape:
        return source
    first = len(shape) - len(own)
    return view(
        source,
        shape,
        lambda i: [ZERO if n == 1 else i[first + a] for a, n in enumerate(own)],
        sizes,
    )


def reduce_last(
    name: str, start: float, terms: ir.Value, shape: Shape, sizes: Sequence[ir.Value]
) -> ir.Value:
    """Combines `terms`, of this shape, along their last axis by the op `name`."""
    return reduce_into(name, terms, splat(start, terms.type.element_type, shape[:-1], sizes))


def reduce_into(name: str, terms: ir.Value, initial: ir.Value) -> ir.Value:
    """Along the last axes of `terms`, which `initial` lacks."""
    rank, kept = terms.type.rank, initial.type.rank
    whole = ir.AffineMap.get_identity(rank)
    maps = [whole, ir.AffineMap.get(rank, 0, list(whole.results)[:kept])]
    op, block = builder.generic([terms], [initial], maps, range(kept, rank))
    with ir.InsertionPoint(block):
        builder.create("linalg.yield", [builder.value(name, list(block.arguments))])
    return op.result


Indices = tuple[Sequence[Expr], Sequence[Expr], Sequence[Expr]]


def contraction(
    left: ir.Value,
    right: ir.Value,
    loops: Shape,
    indices: Callable[[Index], Indices],
    sizes: Sequence[ir.Value],
    is_approximate: bool = False,
    scales: Sequence[ir.Value] = (),
) -> ir.Value:
    """`result[k] += left[i] * right[j]` at each point of the loops, where `i, j, k` are its
    `indices`. Narrower floats are summed in f32, and signed bytes in i32. If it `is_approximate`,
    factors of f32 may be rounded to TF32, and fp8 may be summed on tensor cores alone. Each
    factor may have `scales`, which lack its last axis."""
    # The variable of a loop of one trip would simplify to zero, and linalg needs it in some map.
    point = identity_index(tuple(as_expr(2) if size.high < 2 else size for size in loops))
    *places, kept = indices(point)
    places += [place[:-1] for place in places[: len(scales)]]
    is_bytes = left.type.element_type == builder.integer_type(8)
    element = builder.integer_type(32) if is_bytes else compute_type(left.type.element_type)
    op, block = builder.generic(
        [left, right, *scales],
        [splat(0, element, tuple(loops[point.index(index)] for index in kept), sizes)],
        [map_attr(place, point).value for place in (*places, kept)],
        [axis for axis, index in enumerate(point) if index not in kept],
    )
    with ir.InsertionPoint(block):
        *scalars, running = block.arguments
        factors = scalars[:2]
        if element != left.type.element_type:
            widening = "arith.extsi" if is_bytes else "arith.extf"
            factors = [builder.cast(widening, factor, element) for factor in factors]
        kind = "f" if isinstance(element, ir.FloatType) else "i"
        flags = {"fastmath": ir.Attribute.parse("#arith.fastmath<afn>")} if is_approximate else {}
        term = builder.value(f"arith.mul{kind}", factors, **flags)
        if scales:
            term = builder.value("arith.mulf", [term, builder.value("arith.mulf", scalars[2:])])
        builder.create("linalg.yield", [builder.value(f"arith.add{kind}", [running, term])])
    return op.result

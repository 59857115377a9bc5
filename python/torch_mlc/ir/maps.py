"""Between index expressions and the affine maps that hold them in the IR."""

from collections.abc import Sequence
from functools import reduce

from torch_mlir import ir

from torch_mlc.errors import CompileError
from torch_mlc.indexing import Atom, Expr, FloorDiv, Index, Mod, Symbol, as_expr
from torch_mlc.ir.builder import integer_attr
from torch_mlc.ir.memo import remembered
from torch_mlc.ir.symbols import size_symbols


def apply_map(
    affine_map: ir.AffineMap, dims: Sequence[Expr] = (), symbols: Sequence[Expr] | None = None
) -> Index:
    """The map's results. Without `symbols`, `sN` is the function's Nth symbolic size."""
    return _apply(affine_map, tuple(dims), size_symbols() if symbols is None else tuple(symbols))


def results_of(op: ir.Operation, operands: Sequence[Expr]) -> Index:
    """Of an op of the `affine` dialect, whose operands are its map's dimensions and symbols."""
    affine_map = op.attributes["map"].value
    return apply_map(affine_map, operands[: affine_map.n_dims], operands[affine_map.n_dims :])


@remembered
def _apply(affine_map: ir.AffineMap, dims: Index, symbols: Index) -> Index:
    sizes = symbols + size_symbols(affine_map.n_symbols)[len(symbols) :]

    def convert(expr: ir.AffineExpr) -> Expr:
        if isinstance(expr, ir.AffineDimExpr):
            return dims[expr.position]
        if isinstance(expr, ir.AffineSymbolExpr):
            return sizes[expr.position]
        if isinstance(expr, ir.AffineConstantExpr):
            return as_expr(expr.value)
        assert isinstance(expr, ir.AffineBinaryExpr)
        left, right = convert(expr.lhs), convert(expr.rhs)
        if isinstance(expr, ir.AffineAddExpr):
            return left + right
        if isinstance(expr, ir.AffineMulExpr):
            return left * right
        if right.constant is not None and right.constant < 0:
            raise CompileError(f"the divisor in '{expr}' is negative")
        if isinstance(expr, ir.AffineModExpr):
            return left % right
        return left // right if isinstance(expr, ir.AffineFloorDivExpr) else left.ceil_div(right)

    return tuple(convert(result) for result in affine_map.results)


def map_attr(
    results: Sequence[Expr], dims: Sequence[Expr] = (), symbols: Sequence[Expr] = ()
) -> ir.AffineMapAttr:
    """The map from the variables `dims` and `symbols` to `results`."""
    leaves: dict[Atom, ir.AffineExpr] = {}
    for variables, make in ((dims, ir.AffineDimExpr.get), (symbols, ir.AffineSymbolExpr.get)):
        leaves.update((atom, make(i)) for i, item in enumerate(variables) for atom in item.leaves)

    def convert_atom(atom: Atom) -> ir.AffineExpr:
        if isinstance(atom, FloorDiv):
            return ir.AffineExpr.get_floor_div(convert(atom.dividend), convert(atom.divisor))
        if isinstance(atom, Mod):
            return ir.AffineExpr.get_mod(convert(atom.dividend), convert(atom.divisor))
        return leaves[atom]

    def convert(expr: Expr) -> ir.AffineExpr:
        total: ir.AffineExpr = ir.AffineConstantExpr.get(0)
        for monomial, factor in sorted(expr.terms.items(), key=lambda term: (not term[0], term)):
            factors = [*map(convert_atom, monomial), ir.AffineConstantExpr.get(factor)]
            total = total + reduce(lambda left, right: left * right, factors)
        return total

    converted = [convert(result) for result in results]
    return ir.AffineMapAttr.get(ir.AffineMap.get(len(dims), len(symbols), converted))


def symbols_of(*exprs: Expr) -> Index:
    """The function's sizes, up to the last that the expressions depend on."""
    leaves = (leaf for expr in exprs for leaf in expr.leaves if isinstance(leaf, Symbol))
    return size_symbols(max((leaf.position + 1 for leaf in leaves), default=0))


def sizes_attr(sizes: Sequence[Expr], dims: Sequence[Expr] = ()) -> ir.AffineMapAttr:
    """A map whose symbols are the function's sizes, and not its op's operands."""
    return map_attr(sizes, dims, symbols_of(*sizes))


def size_attr(size: Expr) -> ir.Attribute:
    """An integer where that will do."""
    return sizes_attr([size]) if size.constant is None else integer_attr(size.constant)


def size_list_attr(sizes: Sequence[Expr]) -> ir.ArrayAttr:
    return ir.ArrayAttr.get([*map(size_attr, sizes)])


def is_size_attr(attribute: ir.Attribute) -> bool:
    if isinstance(attribute, ir.AffineMapAttr):
        return attribute.value.n_dims == 0 and len(attribute.value.results) == 1
    return isinstance(attribute, ir.IntegerAttr)


def read_size(attribute: ir.Attribute) -> Expr:
    if isinstance(attribute, ir.AffineMapAttr):
        return apply_map(attribute.value)[0]
    return as_expr(attribute.value)

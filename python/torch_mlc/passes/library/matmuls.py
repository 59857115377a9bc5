"""A contraction as a library sees it: `alpha * lhs @ rhs + beta * addend`, rounded once."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch_mlir import ir

from torch_mlc.analysis.accesses import Read, is_reduction
from torch_mlc.analysis.contractions import Contraction, K, N, contraction_of, is_zero
from torch_mlc.analysis.memory import dense_spec, is_in_memory
from torch_mlc.analysis.operands import through_views
from torch_mlc.analysis.scalar_trees import Terms
from torch_mlc.analysis.shapes import Shapes, indexing_maps
from torch_mlc.indexing import ZERO, Index, Shape, identity_index
from torch_mlc.ir.maps import apply_map
from torch_mlc.ir.rewriting import users
from torch_mlc.passes.library.layouts import Strided, strided_view
from torch_mlc.plan import TensorSpec


class Epilogue(NamedTuple):
    """What a call does after the sum, which gives the value `end`."""

    end: ir.Value
    alpha: float = 1
    beta: float = 1
    addend: Read | float | None = None
    """A number, or a tensor and the index at which the identity index of `end` reads it."""


class Matmul(NamedTuple):
    op: ir.Operation
    contraction: Contraction
    epilogues: list[Epilogue]

    @property
    def sizes(self) -> Shape:
        """The batch, M, N and K."""
        return tuple(map(self.contraction.extent, range(4)))

    def operand_shape(self, side: int) -> Shape:
        """The batch, then M for side 0 or N for side 1, and then K."""
        return self.sizes[0], self.sizes[1 + side], self.sizes[K]

    def operand_index(self, side: int, point: Index) -> Index:
        batch, line, step = point
        loops = self.contraction.loop_index(
            (batch, *((ZERO, line) if side else (line, ZERO)), step)
        )
        return apply_map(indexing_maps(self.op)[side], loops)

    def result_index(self, point: Index) -> Index:
        """Of the element at this batch, row and column."""
        loops = self.contraction.loop_index((*point, ZERO))
        return apply_map(indexing_maps(self.op)[2], loops)

    def layout(
        self, side: int, specs: Mapping[ir.Value, TensorSpec], shapes: Shapes
    ) -> tuple[Strided | None, bool]:
        """An operand's layout, or the one that storing it gives, and whether it is in memory."""
        point = identity_index(self.operand_shape(side))
        *_, base = through_views(self.op.operands[side], self.operand_index(side, point), shapes)
        spec = specs.get(base.value) or dense_spec(
            shapes.of(base.value), base.value.type.element_type
        )
        return strided_view(base, point, spec), base.value in specs

    def bias_of(self, epilogue: Epilogue, shapes: Shapes) -> ir.Value | None:
        """The addend, if it is a vector along N."""
        if not isinstance(epilogue.addend, tuple):
            return None
        (tensor, place), point = epilogue.addend, identity_index(shapes.of(self.op.result))
        column = self.contraction.matmul_index(self.op.result, point)[N]
        is_vector = place == (column,) and shapes.of(tensor) == (self.sizes[N],)
        return tensor if is_vector else None


def matmul_of(op: ir.Operation, shapes: Shapes) -> Matmul | None:
    """None unless a library can compute it: it has no windows, and it ends in a rounding."""
    found = contraction_of(op, shapes)
    if found is None or found.element in ("i1", "i8", "i16") or found.is_fp8:
        return None
    if not all(each.is_projected_permutation for each in indexing_maps(op)):
        return None
    terms, point = Terms(shapes), identity_index(shapes.of(op.result))
    *_, initial = op.operands
    start = Epilogue(op.result, addend=None if is_zero(initial) else (initial, point))
    matmul = Matmul(op, found, [start])
    if str(op.result.type.element_type) == found.element:
        return matmul._replace(epilogues=[_with_bias(matmul, terms)])
    # A library rounds its result, so it must be given all that comes before our rounding.
    ends = [] if start.addend is not None else [*_roundings(start, found.element, terms)]
    known = [end for end in ends if end is not None]
    return matmul._replace(epilogues=known) if known and len(known) == len(ends) else None


def _with_bias(matmul: Matmul, terms: Terms) -> Epilogue:
    """Anything else is as well left to the next kernel."""
    (plain,) = matmul.epilogues
    epilogue: Epilogue | None = plain
    while epilogue and epilogue.addend is None and len(readers := users(epilogue.end)) == 1:
        epilogue = _extended(epilogue, readers[0], matmul.contraction.element, terms)
    bias = epilogue and matmul.bias_of(epilogue, terms.shapes)
    return epilogue if epilogue and bias and is_in_memory(bias) else plain


def _roundings(start: Epilogue, element: str, terms: Terms) -> Iterator[Epilogue | None]:
    """One for each use of the sum: None unless it ends in a rounding to `element`."""
    for user in dict.fromkeys(users(start.end)):
        longer = _extended(start, user, element, terms)
        if longer is None or str(longer.end.type.element_type) == element:
            yield longer
        else:
            yield from _roundings(longer, element, terms)


def _extended(
    epilogue: Epilogue, user: ir.Operation, element: str, terms: Terms
) -> Epilogue | None:
    """The epilogue with one more op, if that scales, adds or rounds."""
    is_pointwise = (
        user.name == "linalg.generic" and len(user.results) == 1 and not is_reduction(user)
    )
    shape = terms.shapes.of(epilogue.end)
    if not is_pointwise or terms.shapes.of(user.result) != shape:
        return None
    point = identity_index(shape)
    term, running = terms.at(user.result, point), terms.at(epilogue.end, point)
    others = [operand for operand in term.operands if operand is not running]
    if len(others) != len(term.operands) - 1:
        return None
    if term.name == "arith.truncf" and str(term.type) == element:
        return epilogue._replace(end=user.result)
    if epilogue.addend is not None:
        return None
    if term.name == "arith.mulf" and others[0].number and epilogue.alpha == 1:
        return Epilogue(user.result, others[0].number)
    if term.name != "arith.addf":
        return None
    addend, beta = others[0], 1.0
    if addend.name == "arith.mulf" and (factor := addend.operands[1].number):
        addend, beta = addend.operands[0], factor
    addend = addend.operands[0] if addend.name == "arith.extf" else addend
    if addend.number is not None:
        return Epilogue(user.result, epilogue.alpha, beta, addend.number)
    is_tensor = addend.place is not None and str(addend.type) == element
    return Epilogue(user.result, epilogue.alpha, beta, addend.place) if is_tensor else None

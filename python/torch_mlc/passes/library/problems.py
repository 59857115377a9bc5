"""What the choice between our kernel and a library's may know of an op."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from torch_mlir import ir

from torch_mlc.analysis.accesses import can_fail
from torch_mlc.analysis.convolutions import CONVOLUTION_OPS, convolution_of
from torch_mlc.analysis.memory import memory_specs
from torch_mlc.analysis.operands import is_worth_realigning
from torch_mlc.analysis.scalar_trees import Terms
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import ONE, Expr, identity_index, product
from torch_mlc.ir.buffers import dtype_of, element_bytes
from torch_mlc.ir.module import entry_function, functions
from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import body, operations, produced_by
from torch_mlc.passes.library.matmuls import Matmul, matmul_of
from torch_mlc.plan import FULL_ALIGNMENT, ITEMSIZES, TensorSpec

_MIN_HINT = 64
_MAX_WIDENING_OPS = 32
# Copying an operand to a better layout pays if each of its elements is then used this many times.
MIN_REUSE = 128
# TF32 can only be read along K. With so many uses, an operand's copy takes a fifth of the time.
_MIN_TRANSPOSED_REUSE = 2048

_Convolution = Literal["convolution", "depthwise", "transposed convolution", "filters' gradient"]


@dataclass(frozen=True)
class LibraryProblem:
    """`batch` matmuls of `m` x `k` by `k` x `n`. For a convolution, those are its groups, its
    pixels, and for one group its output channels, and its taps times its input channels. The
    filters' gradient sums over the pixels instead. For
    attention, they are its heads, queries, keys and head size."""

    kind: _Convolution | Literal["matmul", "attention"]
    batch: int
    m: int
    n: int
    k: int
    dtype: str
    tf32: bool = False
    aligned: bool = True
    """Whether both operands can be read 16 bytes at a time, or are worth a copy that can."""
    sums_rows: bool = False
    """Whether the left operand lies across K, as in a weight's gradient."""
    is_gathered: bool = False
    """Whether each of a batch of GEMVs looks up its matrix, as a token does its expert."""
    columns: int = 0
    """For attention, the width of its values."""
    taps: int = 1
    """For a convolution, how many of its sums read each element of the image."""
    varies: str = ""
    """The names of the sizes that are symbolic. Each is given as a size hint."""
    may_be_empty: bool = False

    @classmethod
    def of(
        cls, kind: Any, sizes: Sequence[Expr], element: ir.Type, **others: Any
    ) -> "LibraryProblem":
        varies = "".join(name for name, n in zip("bmnk", sizes, strict=True) if n.leaves)
        batch, m, n, k = (max(n.hint, _MIN_HINT) if n.leaves else n.hint for n in sizes)
        others |= {"varies": varies, "may_be_empty": product(sizes).low < 1}
        return cls(kind, batch, m, n, k, dtype_of(element), **others)

    @property
    def macs(self) -> int:
        """Its multiply-accumulates."""
        return self.batch * self.m * self.n * self.k

    @property
    def bytes(self) -> int:
        """At the least, of its operands and its result."""
        width = self.columns or self.n
        elements = self.m * self.k // self.taps + self.n * self.k + self.m * width
        return self.batch * elements * ITEMSIZES[self.dtype]

    @property
    def is_16_bit(self) -> bool:
        return self.dtype in ("float16", "bfloat16")

    def __str__(self) -> str:
        sizes = " x ".join(map(str, (self.batch, self.m, self.n, self.k)))
        notes = ", unaligned" * (not self.aligned)
        return f"{self.kind} of {sizes} in {'tf32' if self.tf32 else self.dtype}{notes}"


def problems_in(module: ir.Module, shapes: Shapes) -> Iterator[tuple[ir.Operation, LibraryProblem]]:
    """Each op that a library could compute."""
    entry, specs = entry_function(module), None
    for op in operations(body(entry)):
        if op.name in CONVOLUTION_OPS:
            yield op, _convolution_problem(op, shapes)
        elif op.name == "mlc.sdpa":
            *batch, queries, columns = shapes.of(op.result)
            sizes = product(batch), queries, *shapes.of(named(op).key)[-2:]
            element = op.result.type.element_type
            yield op, LibraryProblem.of("attention", sizes, element, columns=columns.hint)
        elif (matmul := matmul_of(op, shapes)) is not None:
            specs = memory_specs(entry, functions(module)) if specs is None else specs
            yield op, _matmul_problem(matmul, specs, shapes)


def _convolution_problem(op: ir.Operation, shapes: Shapes) -> LibraryProblem:
    found = convolution_of(op, shapes)
    kind = "depthwise" if found.is_depthwise else "convolution"
    pixels = found.shape[0] * product(found.shape[2:])
    sizes = product([found.groups]), pixels, found.outputs, product(found.taps) * found.inputs
    tf32, aligned = found.allows_tf32 and not found.is_depthwise, True
    if op.name == "mlc.filters_gradient":
        kind = kind if found.has_small_window else "filters' gradient"
        sizes = sizes[0], sizes[3], sizes[2], pixels
        aligned = found.groups > 1 or found.inputs.is_multiple_of(FULL_ALIGNMENT // 2)
    elif found.is_transposed and max(found.stride) > 1 and not found.is_depthwise:
        kind = "transposed convolution"
    others = {"tf32": tf32, "aligned": aligned, "taps": max(product(found.taps).hint, 1)}
    return LibraryProblem.of(kind, sizes, op.result.type.element_type, **others)


def _matmul_problem(
    matmul: Matmul, specs: Mapping[ir.Value, TensorSpec], shapes: Shapes
) -> LibraryProblem:
    element = matmul.op.operands[0].type.element_type
    is_k_aligned = matmul.sizes[3].is_multiple_of(FULL_ALIGNMENT // element_bytes(element))

    def is_aligned(side: int) -> bool:
        view, is_in_memory = matmul.layout(side, specs, shapes)
        reuse = matmul.sizes[2 - side].hint
        if view is not None and view.is_aligned:
            is_across = matmul.contraction.allows_tf32 and view.spec.strides[2] != 1
            return not is_across or reuse >= _MIN_TRANSPOSED_REUSE
        if reuse >= MIN_REUSE and element_bytes(element) == 2 and matmul.sizes[3].constant:
            return True  # Its copy has padded rows.
        return is_k_aligned and (view is None or not is_in_memory or reuse >= MIN_REUSE)

    def is_realigned(side: int) -> bool:
        """The other is small, and can be stored along its lines if K is odd."""
        (view, is_in_memory), lines = matmul.layout(side, specs, shapes), matmul.sizes[2 - side]
        if view is None or not is_in_memory or ONE not in view.steps:
            return False
        is_worth = is_worth_realigning(view.spec, product(view.spec.shape), lines.hint)
        return is_worth and (is_aligned(1 - side) or lines.is_multiple_of(FULL_ALIGNMENT // 2))

    def is_looked_up(side: int) -> bool:
        """Perhaps as bytes, which are then widened and scaled."""
        if matmul.sizes[2 - side] != 1:
            return False
        shape = matmul.operand_shape(side)
        index = matmul.operand_index(side, identity_index(shape))
        terms = islice(Terms(shapes).at(matmul.op.operands[side], index).walk(), _MAX_WIDENING_OPS)
        tensors = (term.place[0] for term in terms if term.place and term.op is None)
        sources = (
            each for each in tensors if 2 * product(shapes.of(each)).hint >= product(shape).hint
        )
        return any((op := produced_by(each, "linalg.generic")) and can_fail(op) for each in sources)

    left, _ = matmul.layout(0, specs, shapes)
    return LibraryProblem.of(
        "matmul",
        matmul.sizes,
        element,
        tf32=matmul.contraction.allows_tf32,
        is_gathered=is_looked_up(0) or is_looked_up(1),
        sums_rows=left is not None and left.spec.strides[1] == 1 != left.spec.strides[2],
        aligned=(is_aligned(0) and is_aligned(1)) or is_realigned(0) or is_realigned(1),
    )

"""The heuristics that give each kernel a schedule."""

from dataclasses import dataclass

from torch_mlir import ir

from mlc_dialects import DomainAttr
from torch_mlc.analysis.kernel import FusedKernel
from torch_mlc.analysis.reductions import combiner_of
from torch_mlc.indexing import Expr, bind, dense_strides, product, variable
from torch_mlc.ir.maps import map_attr
from torch_mlc.ir.module import KERNEL, SCHEDULE, TARGET, fused_kernels
from torch_mlc.ir.passes import Pass
from torch_mlc.ir.schedule import Schedule
from torch_mlc.plan import ITEM_BYTES, TensorSpec
from torch_mlc.targets.description import Target, find_target

_BLOCK_THREADS = 128
_WIDEST_VECTOR = 8
# Elements that a thread holds of a row that stays in registers: usually, and at most.
_ROW_ELEMENTS, _MOST_ROW_ELEMENTS = 32, 32
_CPU_LANES = 16

_Accesses = list[tuple[TensorSpec, Expr]]


@dataclass(frozen=True)
class ChooseSchedule(Pass):
    """Gives a `#mlc.schedule` to each kernel that has none, and records the target.

    A pointwise kernel that transposes also has its domain folded into two dimensions, so that a
    tile can be contiguous along one for its loads, and along the other for its stores.
    """

    name = "mlc-choose-schedule"
    target: str = "sm_90"

    def run(self, module: ir.Module) -> None:
        target = find_target(self.target)
        module.operation.attributes[TARGET] = ir.StringAttr.get(target.name)
        for function in fused_kernels(module):
            if SCHEDULE not in function.attributes:
                function.attributes[SCHEDULE] = _choose(FusedKernel(function), target).attribute()


def _choose(kernel: FusedKernel, target: Target) -> Schedule:
    accesses = kernel.accesses()
    reductions = [anchor for anchor in kernel.anchors.values() if anchor.reduces]
    if not reductions and kernel.columns == 1:
        if target.is_gpu and (folded := _fold_transpose(kernel, accesses)):
            return _transposing(folded, target)
        return _pointwise(kernel, accesses, target)
    if kernel.columns == 1 or any(combiner_of(anchor.value) is None for anchor in reductions):
        return _pointwise(kernel, accesses, target)
    along_rows = _contiguous_bytes(accesses, kernel.row, kernel.column)
    along_columns = _contiguous_bytes(accesses, kernel.column, kernel.row)
    if sum(along_rows) > sum(along_columns):
        return _column_reduction(kernel, accesses, target)
    return _row_reduction(kernel, accesses, target)


def _round_up(size: int) -> int:
    return 1 << (max(size, 1) - 1).bit_length()


def _contiguous_bytes(accesses: _Accesses, axis: Expr, other: Expr) -> list[int]:
    """Element sizes of the accesses that step through memory along `axis` and span the domain."""
    return [
        ITEM_BYTES[spec.dtype]
        for spec, offset in accesses
        if (other == 0 or offset.depends_on(other)) and _first_step(offset, axis, 1) == 1
    ]


def _first_step(offset: Expr, axis: Expr, distance: int) -> Expr:
    start, moved = (offset.substitute(bind([axis], [product([n])])) for n in (0, distance))
    return moved - start


def _vector_width(accesses: _Accesses, axis: Expr, extent: Expr, target: Target) -> int:
    """The widest vector that makes some access one aligned instruction."""
    for width in (_WIDEST_VECTOR, 4, 2):
        lane = variable("lane", width)
        split = bind([axis], [variable("chunk", extent.ceil_div(width)) * width + lane])
        for spec, offset in accesses:
            size = ITEM_BYTES[spec.dtype] * width
            start = offset.substitute(split) - lane
            if (
                size <= min(spec.alignment, target.vector_bytes)
                and not start.depends_on(lane)
                and start.is_multiple_of(width)
            ):
                return width
    return 1


def _pointwise(kernel: FusedKernel, accesses: _Accesses, target: Target) -> Schedule:
    rows = _round_up(kernel.rows.high)
    if not target.is_gpu:
        lanes = min(_CPU_LANES, rows)
        return Schedule((lanes, 1), (1, 1), (lanes, 1))
    vector = min(_vector_width(accesses, kernel.row, kernel.rows, target), rows)
    threads = min(_BLOCK_THREADS, rows // vector)
    # A large kernel needs more bytes in flight than one access a thread provides.
    fills_gpu = kernel.rows.high >= 16 * _BLOCK_THREADS * _WIDEST_VECTOR * target.processors
    repeats = max(_WIDEST_VECTOR // vector, 2) if fills_gpu else 1
    return Schedule((threads * vector * repeats, 1), (threads, 1), (vector, 1))


def _fold_transpose(kernel: FusedKernel, accesses: _Accesses) -> FusedKernel | None:
    anchor = kernel.stores[0].anchor if kernel.stores else None
    if anchor is None or kernel.rows.constant is None:
        return None
    strides = dense_strides(anchor.shape, kernel.placement.orders[anchor])
    for spec, offset in accesses:
        if (
            product(spec.shape).high < kernel.rows.high
            or _first_step(offset, kernel.row, 1).high < 8
        ):
            continue
        for columns in sorted(stride.high for stride in strides):
            if (
                8 <= columns <= kernel.rows.high // 8
                and _first_step(offset, kernel.row, columns) == 1
            ):
                sizes = map_attr([kernel.rows // columns, product([columns])])
                kernel.function.attributes[KERNEL] = DomainAttr.get(sizes)
                return FusedKernel(kernel.function)
    return None


def _transposing(kernel: FusedKernel, target: Target) -> Schedule:
    """Each thread transposes a small square in its registers."""
    accesses = kernel.accesses()
    down = _vector_width(accesses, kernel.row, kernel.rows, target)
    across = _vector_width(accesses, kernel.column, kernel.columns, target)
    threads = (4, 8) if down <= across else (8, 4)
    threads = (threads[0] * 2, threads[1] * 2) if down * across < 64 else (8, 8)
    return Schedule((threads[0] * down, threads[1] * across), threads, (down, across))


def _row_reduction(kernel: FusedKernel, accesses: _Accesses, target: Target) -> Schedule:
    columns = kernel.columns.high
    if not target.is_gpu:
        lanes = min(_CPU_LANES, _round_up(columns))
        return Schedule((1, lanes), (1, 1), (1, lanes))
    vector = _vector_width(accesses, kernel.column, kernel.columns, target)
    chunks = max(-(-columns // vector), 1)
    # Where rows are too few to fill the GPU, latency counts, so a row gets more threads.
    is_small = kernel.rows.high * columns < 4 * 1024 * _WIDEST_VECTOR * target.processors
    wanted = 1 if is_small and vector > 1 else min(_ROW_ELEMENTS // vector, 8)
    threads = max(_round_up(-(-chunks // wanted)), min(_round_up(chunks), target.warp_size))
    threads = min(threads, target.max_threads_per_block)
    repeats = -(-chunks // threads)
    if kernel.columns.constant is None:
        threads, repeats = 2 * _BLOCK_THREADS, 1
    elif repeats * vector > _MOST_ROW_ELEMENTS:
        repeats = max(_WIDEST_VECTOR // vector, 2)
    rows = min(max(_BLOCK_THREADS // threads, 1), _round_up(kernel.rows.high))
    return Schedule((rows, threads * repeats * vector), (rows, threads), (1, vector))


def _column_reduction(kernel: FusedKernel, accesses: _Accesses, target: Target) -> Schedule:
    """Memory is contiguous across the rows, so the threads of a warp take different rows."""
    rows = _round_up(kernel.rows.high)
    if not target.is_gpu:
        lanes = min(_CPU_LANES, rows)
        return Schedule((lanes, 4), (1, 1), (lanes, 1))
    vector = min(max(_vector_width(accesses, kernel.row, kernel.rows, target), 2), rows)
    across = min(rows // vector, 4 if rows < 32 * vector * target.processors else target.warp_size)
    down = min(_round_up(kernel.columns.high), 512 // across)
    repeats = 4 if kernel.columns.high >= 16 * down else 1
    return Schedule((across * vector, down * repeats), (across, down), (vector, 1))

"""A GPU thread's matrix, copy and barrier instructions. Each op is one instruction of PTX, with
a flat buffer and the index of an element in place of each address.

A *swizzle* of `w` bytes (32, 64 or 128) stores rows of `w` bytes so that a column is spread over
all banks: the byte that belongs at `a` lies at `a ^ (a >> 3 & w - 16)`.
"""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from torch_mlir import ir
from torch_mlir.dialects.ext import Operand, Result

from mlc_dialects.attributes import MatrixAttr, TensorMapAttr
from mlc_dialects.dialect import (
    CheckedOp,
    element_errors,
    factor_errors,
    pending_errors,
    stand_in,
    sums_of,
)

Index: TypeAlias = ir.IndexType
Buffer: TypeAlias = ir.MemRefType
Vector: TypeAlias = ir.VectorType

_SWIZZLES = (32, 64, 128)


def _shared_errors(*buffers: ir.Value) -> Iterator[str]:
    if any(buffer.type.rank != 1 or buffer.type.memory_space is None for buffer in buffers):
        yield "expects a flat buffer in shared memory"


def _barrier_errors(barriers: ir.Value) -> Iterator[str]:
    yield from _shared_errors(barriers)
    if str(barriers.type.element_type) != "i64":
        yield "expects barriers of i64"


def _tensor_errors(tensor: TensorMapAttr, source: ir.Value) -> Iterator[str]:
    """The limits of TMA, which the driver would otherwise report only at a launch."""
    sizes, strides, box = (
        [stand_in(n) or 0 for n in tensor.sizes],
        [-1 if (stride := stand_in(n)) is None else stride for n in tensor.strides],
        [ir.IntegerAttr(n).value for n in tensor.box],
    )
    item, offset = source.type.element_type.width // 8, tensor.offset.value
    if not 1 <= len(sizes) == len(strides) == len(box) <= 5:
        yield "expects a tensor of 1 to 5 axes, each with a size, a stride and a side of the box"
    if not all(1 <= size <= 2**32 for size in sizes) or not all(1 <= side <= 256 for side in box):
        yield "expects sizes from 1 to 2^32, and a box with sides from 1 to 256"
    if box[0] * item not in _SWIZZLES:
        yield f"expects a box that is 32, 64 or 128 bytes wide, not {box[0] * item}"
    if strides[0] != 1 or any(n * item not in range(0, 2**40, 16) for n in (offset, *strides[1:])):
        yield "expects a first stride of 1, and other strides and an offset in units of 16 bytes"


def _matrix_errors(*matrices: MatrixAttr) -> Iterator[str]:
    for matrix in matrices:
        if matrix.swizzle.value not in _SWIZZLES:
            yield f"expects a swizzle of 32, 64 or 128, not {matrix.swizzle.value}"
        if any(n.value not in range(0, 2**18, 16) for n in (matrix.leading, matrix.stride)):
            yield "expects a matrix's offsets to be multiples of 16 below 2^18"


def _warpgroup_errors(op: CheckedOp, *, runs_along_k: bool = False) -> Iterator[str]:
    if not runs_along_k and str(op.lhs.type.element_type) not in ("f16", "bf16"):
        yield "expects matrices of f16 or bf16, unless both are in shared memory and run along K"
    allowed = {f"vector<{n}x{sums_of(op.lhs)}>" for n in range(4, 129, 4)}
    if op.sum.type != op.accumulator.type or str(op.sum.type) not in allowed:
        yield f"expects to accumulate in a multiple of 4 {sums_of(op.lhs)}, up to 128"


class BarrierInitOp(CheckedOp, name="barrier_init"):
    """`mbarrier.init`. A phase ends once `arrivals` threads have arrived and all the bytes that
    they announced have landed. The first phase has parity 0."""

    barriers: Operand[Buffer]
    index: Operand[Index]
    arrivals: ir.IntegerAttr

    def errors(self) -> Iterator[str]:
        yield from _barrier_errors(self.barriers)
        if not 1 <= self.arrivals.value < 2**20:
            yield "expects from 1 to 2^20 - 1 arrivals"


class BarrierArriveOp(CheckedOp, name="barrier_arrive"):
    """`mbarrier.arrive`, here or in block `rank` of the cluster. If `bytes` is not zero, the phase
    also waits for that many bytes of `mlc.copy_box`."""

    barriers: Operand[Buffer]
    index: Operand[Index]
    rank: Operand[Index] | None
    bytes: ir.IntegerAttr

    def errors(self) -> Iterator[str]:
        yield from _barrier_errors(self.barriers)
        if not 0 <= self.bytes.value < 2**20:
            yield "expects from 0 to 2^20 - 1 bytes"


class BarrierArriveAfterCopiesOp(CheckedOp, name="barrier_arrive_after_copies"):
    """`cp.async.mbarrier.arrive.noinc`: an arrival that takes place once every `mlc.copy_async`
    that this thread has started has landed."""

    barriers: Operand[Buffer]
    index: Operand[Index]

    def errors(self) -> Iterator[str]:
        yield from _barrier_errors(self.barriers)


class BarrierWaitOp(CheckedOp, name="barrier_wait"):
    """Waits until the barrier's current phase is not of this `parity`. So on a new barrier, a wait
    for parity 1 returns at once."""

    barriers: Operand[Buffer]
    index: Operand[Index]
    parity: Operand[Index]

    def errors(self) -> Iterator[str]:
        yield from _barrier_errors(self.barriers)


class CopyAsyncOp(CheckedOp, name="copy_async"):
    """`cp.async`: starts to copy 16 bytes to shared memory. Unless `valid`, it writes zeros and
    reads nothing."""

    source: Operand[Buffer]
    source_index: Operand[Index]
    buffer: Operand[Buffer]
    index: Operand[Index]
    valid: Operand[ir.IntegerType]

    def errors(self) -> Iterator[str]:
        yield from element_errors(self.source, self.buffer)
        yield from _shared_errors(self.buffer)
        if self.valid.type.width != 1:
            yield "expects 'valid' to be an i1"


class CopyBoxOp(CheckedOp, name="copy_box"):
    """`cp.async.bulk.tensor`: starts to copy the box at `origin` to `buffer[index]`, densely and
    swizzled, with zeros for what lies outside the tensor. `source` is an argument of the kernel.
    The box's bytes count towards `barriers[barrier]`. If `multicast` is not zero, the box and the
    count go to the same places in each block of the cluster whose bit is set.

    The box must start at a multiple of 16 bytes along the first axis, and `buffer[index]` at a
    multiple of 8 of its rows. With the unit attribute `tf32`, f32 arrives rounded to that."""

    source: Operand[Buffer]
    buffer: Operand[Buffer]
    index: Operand[Index]
    barriers: Operand[Buffer]
    barrier: Operand[Index]
    origin: Sequence[Operand[Index]]
    tensor: TensorMapAttr
    multicast: ir.IntegerAttr

    def errors(self) -> Iterator[str]:
        yield from element_errors(self.source, self.buffer)
        yield from _shared_errors(self.buffer)
        yield from _barrier_errors(self.barriers)
        yield from _tensor_errors(self.tensor, self.source)
        if not 0 <= self.multicast.value < 2**16:
            yield "expects 'multicast' to be a mask of 16 bits"
        if len(self.origin) != len(self.tensor.sizes):
            yield f"expects an origin of {len(self.tensor.sizes)} coordinates"


class PrefetchBoxOp(CheckedOp, name="prefetch_box"):
    """Hints that the box at `origin` will be copied soon, which brings it into the L2 cache. With
    no origin, only the tensor's description is fetched."""

    source: Operand[Buffer]
    origin: Sequence[Operand[Index]]
    tensor: TensorMapAttr

    def errors(self) -> Iterator[str]:
        yield from _tensor_errors(self.tensor, self.source)
        if len(self.origin) not in (0, len(self.tensor.sizes)):
            yield f"expects no origin, or one of {len(self.tensor.sizes)} coordinates"


class LoadMatricesOp(CheckedOp, name="load_matrices"):
    """`ldmatrix.x4`: a warp loads four matrices of 8 rows of 16 bytes. Lane `8 * m + r` says where
    row `r` of matrix `m` starts, and lane `4 * r + c` gets its word `c`. With the unit attribute
    `transposed`, each is first transposed as 8 x 8 elements of two bytes."""

    buffer: Operand[Buffer]
    index: Operand[Index]
    words: Result[Vector]

    def errors(self) -> Iterator[str]:
        yield from element_errors(self.buffer, self.words)
        yield from _shared_errors(self.buffer)
        if self.words.type.shape != [128 // self.words.type.element_type.width]:
            yield "expects a result of 16 bytes"
        if "transposed" in self.attributes and self.words.type.element_type.width != 16:
            yield "can transpose only elements of two bytes"


class WarpMmaOp(CheckedOp, name="warp_mma"):
    """`mma.sync.row.col`, on fragments in PTX's order: `m16n8k16` of f16 or bf16, or `m16n8k8`
    of f32, which is first rounded to TF32."""

    lhs: Operand[Vector]
    rhs: Operand[Vector]
    accumulator: Operand[Vector]
    sum: Result[Vector]

    def errors(self) -> Iterator[str]:
        yield from element_errors(self.lhs, self.rhs)
        count = {"f16": 4, "bf16": 4, "f32": 2}.get(str(self.lhs.type.element_type), 0)
        if (self.lhs.type.shape, self.rhs.type.shape) != ([2 * count], [count]):
            yield "expects 16 and 8 bytes of f16, bf16 or f32"
        if {str(self.accumulator.type), str(self.sum.type)} != {"vector<4xf32>"}:
            yield "expects to accumulate in vector<4xf32>"


class WarpgroupMmaOp(CheckedOp, name="warpgroup_mma"):
    """`wgmma.mma_async.m64nNk16`: four warps start to add the product of two matrices of f16 or
    bf16 in shared memory to their accumulators, of which each thread holds `N / 2`, in PTX's order.
    Of f32 it is `m64nNk8`, which ignores the bits that TF32 lacks. Of fp8 it is `m64nNk32`, whose
    sums keep 14 bits. Of signed i8 it is too, with sums of i32 that wrap around.
    Until an `mlc.warpgroup_wait` has passed it on, the sum may only be accumulated further."""

    lhs: Operand[Buffer]
    lhs_index: Operand[Index]
    rhs: Operand[Buffer]
    rhs_index: Operand[Index]
    accumulator: Operand[Vector]
    lhs_matrix: MatrixAttr
    rhs_matrix: MatrixAttr
    sum: Result[Vector]

    def errors(self) -> Iterator[str]:
        yield from factor_errors(self.lhs, self.rhs)
        yield from _shared_errors(self.lhs, self.rhs)
        yield from _matrix_errors(self.lhs_matrix, self.rhs_matrix)
        is_transposed = self.lhs_matrix.transposed.value or self.rhs_matrix.transposed.value
        yield from _warpgroup_errors(self, runs_along_k=not is_transposed)


class WarpgroupMmaHeldOp(CheckedOp, name="warpgroup_mma_held"):
    """An `mlc.warpgroup_mma` whose left operand is in registers, as for `mlc.warp_mma`."""

    lhs: Operand[Vector]
    rhs: Operand[Buffer]
    rhs_index: Operand[Index]
    accumulator: Operand[Vector]
    rhs_matrix: MatrixAttr
    sum: Result[Vector]

    def errors(self) -> Iterator[str]:
        yield from element_errors(self.lhs, self.rhs)
        yield from _shared_errors(self.rhs)
        yield from _matrix_errors(self.rhs_matrix)
        if self.lhs.type.shape != [8]:
            yield "expects a left operand of 8 elements"
        yield from _warpgroup_errors(self)


class SynchronizeWarpgroupOp(CheckedOp, name="synchronize_warpgroup"):
    """A barrier for the four warps of this thread's warpgroup alone."""


class WarpgroupWaitOp(CheckedOp, name="warpgroup_wait"):
    """`wgmma.wait_group`, tied to the accumulators so that nothing reads them before it. With
    `pending = n`, the last `n` groups may still be in flight."""

    accumulator: Operand[Vector]
    sum: Result[Vector]

    def errors(self) -> Iterator[str]:
        if self.sum.type != self.accumulator.type:
            yield "expects its result to have its operand's type"
        if self.sum.type.rank != 1 or str(self.sum.type.element_type) not in ("f32", "i32"):
            yield "expects a flat vector of f32 or i32"
        yield from pending_errors(self)

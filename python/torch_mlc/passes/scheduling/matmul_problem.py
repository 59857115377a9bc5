"""What the choice of a matmul's schedule looks at, and what any schedule must respect."""

import math
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from torch_mlir import ir

from mlc_dialects.dialect import SCALE_BLOCK
from torch_mlc.analysis.accesses import parts_of, scales_of
from torch_mlc.analysis.kernel.fused_kernel import FusedKernel
from torch_mlc.analysis.kernel.recomputation import instruction_count
from torch_mlc.analysis.operands import Box, box_of, is_copyable, through_views
from torch_mlc.errors import CompileError
from torch_mlc.indexing import Expr, ceil_div, extent_of, linearize, product, round_up
from torch_mlc.ir.buffers import element_bytes
from torch_mlc.ir.dot_schedule import MAX_ACCUMULATORS, DotSchedule
from torch_mlc.ir.float_parts import product_count
from torch_mlc.ir.instructions import (
    TF32,
    Instruction,
    Precision,
    Unit,
    instructions_for,
    precision_of,
)
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.operands import named
from torch_mlc.ir.schedule import WARP_ROWS
from torch_mlc.plan import FULL_ALIGNMENT
from torch_mlc.targets.description import Target

# The epilogue takes this many columns at a time, which bounds its registers and its scratch.
_MAX_SLICE_COLUMNS = 64
# For the barriers, and the padding that aligns each ring.
SPARE_BYTES = 2048


class Operand(NamedTuple):
    """A tensor of a kernel's batch, lines and K, with the variables of the last two."""

    value: ir.Value
    line: Expr
    k: Expr

    @property
    def parts(self) -> list["Operand"]:
        return [self._replace(value=part) for part in parts_of(self.value)]

    def access(self, kernel: FusedKernel) -> tuple[int, Expr, tuple[Expr, ...]] | None:
        """Its buffer, offset and guards, if it is read as it is."""
        *_, base = through_views(self.value, (kernel.batch, self.line, self.k), kernel.shapes)
        if base.value not in kernel.inputs:
            return None
        buffer = kernel.inputs.index(base.value)
        return buffer, linearize(base.place, kernel.buffers[buffer].strides), base.guards

    def is_rounded(self, kernel: FusedKernel) -> bool:
        """Whether each matmul that reads it says that it has no bits beyond TF32's."""
        return all(
            f"{name}_rounded" in matmul.op.attributes
            for matmul in kernel.matmuls
            for name in ("lhs", "rhs")
            if getattr(named(matmul.op), name) == self.value
        )

    def box(self, kernel: FusedKernel) -> Box | None:
        access = self.access(kernel)
        if access is None:
            return None
        box = box_of(*access[1:], self.line, self.k, kernel.buffers[access[0]])
        is_transposable = precision_of(self.value.type.element_type).is_transposable
        return box if box and (is_transposable or box.strides[0] != 1) else None


@dataclass(frozen=True)
class MatmulProblem:
    """`boxes` and `copies` say, of the left and the right operands, whether TMA can
    load them, and whether any copy can. `instructions` is the epilogue's cost for each result.
    Symbolic sizes have their size hints."""

    target: Target
    batch: int
    m: int
    n: int
    k: int
    precision: Precision
    matmuls: int = 1
    parts: int = 1
    """Those into which each element of an operand is split."""
    promotes: bool = False
    """Whether each step's sums start from zero, and are then added outside the tensor cores."""
    has_scales: bool = False
    """Whether they are first multiplied by the scales of their block of K."""
    has_prologue: bool = False
    boxes: tuple[bool, bool] = (True, True)
    copies: tuple[bool, bool] = (True, True)
    transposed: tuple[bool, bool] = (False, False)
    instructions: int = 4
    column_instructions: int = 0
    """Those of them that are the same for every row, as a batch norm's factors are."""
    sums_bands: bool = False
    slice_registers: int = 0
    """What a thread needs for the loads and the sums of one slice of the epilogue."""

    @property
    def itemsize(self) -> int:
        return self.precision.itemsize

    @property
    def units(self) -> dict[Unit, Instruction]:
        return instructions_for(self.precision, self.target)

    @property
    def smallest_unit(self) -> Unit:
        return min(self.units, key=lambda unit: unit.warps)

    @property
    def products(self) -> int:
        """The dots of a step."""
        return product_count(self.parts)

    def sums(self, schedule: DotSchedule) -> int:
        """The registers that hold them."""
        return schedule.accumulators(self.matmuls) * (1 + self.promotes)

    def tiles(self, schedule: DotSchedule) -> int:
        down = round_up(ceil_div(self.m, schedule.tile[0]), schedule.cluster)
        return self.batch * down * ceil_div(self.n, schedule.tile[1])

    def stage_bytes(self, schedule: DotSchedule) -> int:
        rows, columns, k = schedule.tile
        return (rows + columns * self.matmuls) * k * self.itemsize * self.parts

    def shared_bytes(self, schedule: DotSchedule) -> int:
        return schedule.stages * self.stage_bytes(schedule) + scratch_bytes(schedule) + SPARE_BYTES

    def check(self, schedule: DotSchedule) -> None:
        target, (_, columns, k), name = self.target, schedule.tile, schedule.instruction
        # The producer's threads take whole lines of 128 bytes, or else 64 shorter ones at a time.
        fit = (box or n % 64 == 0 for box, n in zip(self.boxes, schedule.tile, strict=False))
        line = 64 if schedule.unit.is_asynchronous and all(fit) else 128
        needed = self.shared_bytes(schedule)
        errors = {
            f"'{name}' cannot multiply these operands on {target.name}": schedule.unit
            not in self.units,
            f"a tile's K must be a multiple of {line} bytes": k * self.itemsize % line,
            f"with scales by block, a tile's K must divide {SCALE_BLOCK}": self.has_scales
            and SCALE_BLOCK % k,
            "the sums of bands need whole warpgroups": self.sums_bands and schedule.warps % 4,
            "a prologue needs whole rows in one tile": self.has_prologue and k < self.k,
            "a tile's matmuls have 256 columns at most": columns * self.matmuls > 256,
            f"a thread has room for {MAX_ACCUMULATORS} results": self.sums(schedule)
            > MAX_ACCUMULATORS,
            f"{target.name} has no clusters": schedule.cluster > 1 and not target.has_tma,
            f"it needs {needed} bytes of shared memory, and {target.name} has "
            f"{target.shared_memory_bytes}": needed > target.shared_memory_bytes,
        }
        for message in (message for message, is_error in errors.items() if is_error):
            raise CompileError(f"the schedule is impossible: {message}")


def slice_shape(schedule: DotSchedule) -> tuple[int, int]:
    """The part of a tile that the epilogue takes at a time."""
    return WARP_ROWS * schedule.warps, math.gcd(schedule.tile[1], _MAX_SLICE_COLUMNS)


def scratch_bytes(schedule: DotSchedule) -> int:
    """Through which the epilogue's loads and stores pass."""
    rows, columns = slice_shape(schedule)
    return schedule.teams * rows * (2 * columns + FULL_ALIGNMENT)


def problem_of(kernel: FusedKernel, target: Target) -> MatmulProblem:
    first = kernel.matmuls[0]
    lefts = Operand(first.lhs, kernel.row, kernel.k).parts
    rights = [Operand(m.op.operands[1], kernel.column, kernel.k).parts for m in kernel.matmuls]
    if any(len(own) != len(lefts) for own in rights):
        raise error_at(first.op, "either all the factors are 'mlc.joined', or none")
    element = lefts[0].value.type.element_type
    precision = precision_of(element, allows_tf32="tf32" in first.op.attributes)
    left, right = (
        (
            target.has_tma and all(operand.box(kernel) for operand in side),
            all(_is_copied(kernel, operand, target, precision) for operand in side),
            _is_transposed(kernel, side[0]),
        )
        for side in (lefts, [*chain(*rights)])
    )
    batch, rows, columns, k = (size.hint for size in first.space)
    after = {op for a in kernel.anchors.values() if not a.is_matmul for op in a.folded}
    by_column = (
        op
        for op in after
        if op.regions and product(kernel.shapes.of(op.results[0])).hint <= columns
    )
    sums = sum(store.anchor.sums_bands for store in kernel.stores)
    has_scales = bool(scales_of(first.op))
    is_rough = precision.sums_roughly and "fast" not in first.op.attributes
    return MatmulProblem(
        target,
        batch,
        rows,
        columns,
        k,
        precision,
        matmuls=len(kernel.matmuls),
        parts=len(lefts),
        promotes=len(lefts) > 1 or has_scales or is_rough,
        has_scales=has_scales,
        has_prologue=kernel.prologue is not None,
        boxes=(left[0], right[0]),
        copies=(left[1], right[1]),
        transposed=(left[2], right[2]),
        instructions=sum(map(instruction_count, after)) + 3 * len(kernel.stores),
        column_instructions=sum(map(instruction_count, by_column)),
        sums_bands=sums > 0,
        slice_registers=_loaded_registers(kernel, batch * rows * columns, columns) + 32 * sums,
    )


def _loaded_registers(kernel: FusedKernel, results: int, columns: int) -> int:
    """It has 32 elements of an input that differs by row and by column, if only by image, and 16 of
    one for each column. Only halves are packed. One of the latter is always allowed for."""
    read = {value for a in kernel.anchors.values() if not a.is_matmul for value, _ in a.reads}
    large, by_column = [], []
    for value in (value for value in kernel.inputs if value in read):
        size, count = element_bytes(value.type.element_type), product(kernel.shapes.of(value)).hint
        registers = 32 if size == 1 else 8 * size
        if count >= results or columns < count != results // columns:
            large.append(registers)
        elif count == columns:
            by_column.append(registers // 2)
    return sum(large) + sum(sorted(by_column)[:-1])


def _is_copied(kernel: FusedKernel, operand: Operand, target: Target, precision: Precision) -> bool:
    if target.has_tma and operand.box(kernel):
        return True
    needs_rounding = precision == TF32 and target.has_wgmma and not operand.is_rounded(kernel)
    if (access := operand.access(kernel)) is None or needs_rounding:
        return False
    (buffer, offset, guards), itemsize = access, precision.itemsize
    return kernel.buffers[buffer].alignment == FULL_ALIGNMENT and any(
        is_copyable(offset, (*guards, extent_of(axis) - 1 - axis), axis, itemsize)
        for axis in ((operand.k, operand.line) if precision.is_transposable else (operand.k,))
    )


def _is_transposed(kernel: FusedKernel, operand: Operand) -> bool:
    access = operand.access(kernel)
    return access is not None and not (access[1] - operand.line).depends_on(operand.line)

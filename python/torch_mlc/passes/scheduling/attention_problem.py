"""What the choice of attention's schedule looks at, and what any schedule must respect.

Attention has the `#mlc.dot_schedule` of its second matmul: a tile's rows are queries, its columns
are those of the values, and its K is the keys of one step.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch_mlir import ir

from torch_mlc.analysis.accesses import SPAN_ROWS
from torch_mlc.analysis.kernel.fused_kernel import FusedKernel
from torch_mlc.analysis.operands import through_views
from torch_mlc.analysis.shapes import indexing_maps
from torch_mlc.errors import CompileError
from torch_mlc.indexing import Expr, ceil_div, linearize, round_up, variable
from torch_mlc.ir.buffers import element_bytes
from torch_mlc.ir.dot_schedule import MAX_ACCUMULATORS, DotSchedule
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.maps import apply_map
from torch_mlc.ir.rewriting import produced_by, users
from torch_mlc.passes.scheduling.matmul_problem import SPARE_BYTES, Operand, scratch_bytes
from torch_mlc.targets.description import Target


class AttentionParts(NamedTuple):
    """A kernel's attention. `guards` are in the kernel's variables, of which `k` is the key.
    `span` has the buffer and the offset of each end of the keys, if data gives them."""

    op: ir.Operation
    scores: ir.Value
    queries: Operand
    keys: Operand
    values: Operand
    guards: tuple[Expr, ...]
    span: tuple[tuple[int, Expr], ...]


def attention_parts(kernel: FusedKernel) -> AttentionParts:
    op = kernel.matmuls[0].op
    logits, values, *span = op.operands
    generic = produced_by(logits, "linalg.generic")
    scores = logits if generic is None else generic.operands[0]
    matmul = produced_by(scores, "mlc.scores")
    is_pointwise = generic is None or (
        indexing_maps(generic)[0] == indexing_maps(generic)[-1] == ir.AffineMap.get_identity(3)
    )
    if matmul is None or not is_pointwise or len(users(scores)) != 1:
        raise error_at(op, "the logits must be 'mlc.scores', or one pointwise function of them")
    queries, keys = matmul.operands
    if keys.type.element_type != values.type.element_type:
        raise error_at(op, "the keys and the values must have one element type")
    feature, key = variable("feature", kernel.shapes.of(queries)[2]), kernel.k
    return AttentionParts(
        op,
        scores,
        Operand(queries, kernel.row, feature),
        Operand(keys, key, feature),
        Operand(values, kernel.column, key),
        apply_map(op.attributes["visible"].value, (kernel.batch, kernel.row, key)),
        tuple(_end_of(kernel, end) for end in span),
    )


def _end_of(kernel: FusedKernel, end: ir.Value) -> tuple[int, Expr]:
    batch, rows, *_ = kernel.matmuls[0].space
    *_, base = through_views(end, (kernel.batch, kernel.row // SPAN_ROWS), kernel.shapes)
    is_whole = kernel.shapes.of(end) == (batch, rows.ceil_div(SPAN_ROWS))
    if base.guards or base.value not in kernel.inputs or not is_whole:
        message = f"a span must lie in memory, with an element for each {SPAN_ROWS} rows"
        raise error_at(kernel.matmuls[0].op, message)
    buffer = kernel.inputs.index(base.value)
    return buffer, linearize(base.place, kernel.buffers[buffer].strides)


@dataclass(frozen=True)
class AttentionProblem:
    """`boxes` says whether TMA loads all operands. `biases` is the number of tensors
    that are read for each score, and `skips` whether some rows see fewer keys than others."""

    target: Target
    batch: int
    rows: int
    keys: int
    head: int
    columns: int
    itemsize: int
    boxes: bool = True
    biases: int = 0
    skips: bool = False

    def tiles(self, schedule: DotSchedule) -> int:
        rows, columns, _ = schedule.tile
        return self.batch * ceil_div(self.rows, rows) * ceil_div(self.columns, columns)

    def padded_head(self, schedule: DotSchedule) -> int:
        """With fewer than 64 lines, the warps that load need lines of 128 bytes."""
        return round_up(self.head, 32 if schedule.instruction == "wgmma" else 128 // self.itemsize)

    def stage_bytes(self, schedule: DotSchedule) -> int:
        _, columns, keys = schedule.tile
        return (self.padded_head(schedule) + columns) * keys * self.itemsize

    def shared_bytes(self, schedule: DotSchedule) -> int:
        queries = schedule.tile[0] * self.padded_head(schedule) * self.itemsize
        fixed = queries + scratch_bytes(schedule) + 2 * SPARE_BYTES
        return fixed + schedule.stages * self.stage_bytes(schedule)

    def held(self, schedule: DotSchedule) -> int:
        """The registers that a thread's sums, scores and weights take."""
        rows, columns, keys = schedule.tile
        return rows * (columns + keys + keys * self.itemsize // 4) // schedule.threads

    def check(self, schedule: DotSchedule) -> None:
        target, (_, columns, keys), name = self.target, schedule.tile, schedule.instruction
        has_instruction = {
            "wgmma": target.has_wgmma and self.itemsize == 2,
            "mma": self.itemsize == 2,
            "fma": self.itemsize == 4,
        }
        needed, step = self.shared_bytes(schedule), 16 if name == "fma" else 32
        errors = {
            f"'{name}' cannot multiply these operands on {target.name}": not has_instruction[name],
            "attention has one team, and no cluster": max(schedule.teams, schedule.cluster) > 1,
            f"a step has a multiple of {step} keys, up to 256": keys % step or keys > 256,
            "a tile has a multiple of 32 columns, up to 256": columns % 32 or columns > 256,
            f"a thread has room for {MAX_ACCUMULATORS} sums, scores and weights": (
                self.held(schedule) > MAX_ACCUMULATORS
            ),
            f"it needs {needed} bytes of shared memory, and {target.name} has "
            f"{target.shared_memory_bytes}": needed > target.shared_memory_bytes,
        }
        for message in (message for message, is_error in errors.items() if is_error):
            raise CompileError(f"the schedule is impossible: {message}")


def attention_problem_of(kernel: FusedKernel, target: Target) -> AttentionProblem:
    parts = attention_parts(kernel)
    batch, rows, columns, keys = (size.hint for size in kernel.matmuls[0].space)
    operands = (parts.queries, parts.keys, parts.values)
    limits = (*parts.guards, *(offset for _, offset in parts.span))
    offsets = (offset for _, offset in kernel.loads())
    return AttentionProblem(
        target,
        batch,
        rows,
        keys,
        parts.queries.k.high + 1,
        columns,
        itemsize=element_bytes(parts.values.value.type.element_type),
        boxes=target.has_tma and all(operand.box(kernel) for operand in operands),
        biases=sum(o.depends_on(kernel.row) and o.depends_on(kernel.k) for o in offsets),
        skips=any(limit.depends_on(kernel.row) for limit in limits),
    )

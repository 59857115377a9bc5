"""Gives each kernel a schedule."""

from dataclasses import dataclass

from torch_mlir import ir

from mlc_dialects import DomainAttr
from torch_mlc.analysis.access_patterns import patterns_of
from torch_mlc.analysis.dot_schedules import default_dot_schedule
from torch_mlc.analysis.kernel import FusedKernel
from torch_mlc.analysis.schedules import default_schedule
from torch_mlc.indexing import Expr, as_expr, dense_strides, product
from torch_mlc.ir.maps import sizes_attr
from torch_mlc.ir.module import DOT_SCHEDULE, KERNEL, SCHEDULE, TARGET, fused_kernels
from torch_mlc.ir.passes import Pass
from torch_mlc.targets.description import find_target

# Accesses that are fewer elements apart than this share cache lines well enough.
_NEAR = 16
# Enough for a block to take a row, and for the rows to fill a GPU.
_LONG_ROW, _MANY_ROWS = 1024, 256


@dataclass(frozen=True)
class ChooseSchedule(Pass):
    """Gives a schedule to each kernel that has none, and records the target.

    A pointwise kernel that transposes also has its domain folded into two dimensions, so that a
    tile can be contiguous along one for its loads, and along the other for its stores. So has one
    over long rows of an odd width, whose vectors would otherwise span two rows.
    """

    name = "mlc-choose-schedule"
    target: str = "sm_90"

    def run(self, module: ir.Module) -> None:
        target = find_target(self.target)
        module.operation.attributes[TARGET] = ir.StringAttr.get(target.name)
        for function in fused_kernels(module):
            if SCHEDULE in function.attributes or DOT_SCHEDULE in function.attributes:
                continue
            kernel = FusedKernel(function)
            if kernel.matmuls:
                function.attributes[DOT_SCHEDULE] = default_dot_schedule(kernel, target).attribute()
                continue
            if target.is_gpu and (columns := _folded_width(kernel)):
                sizes = sizes_attr([kernel.rows // columns, columns])
                function.attributes[KERNEL] = DomainAttr.get(sizes)
                kernel = FusedKernel(function)
            function.attributes[SCHEDULE] = default_schedule(kernel, target).attribute()


def _folded_width(kernel: FusedKernel) -> Expr | None:
    """The number of columns at which a far-strided access becomes contiguous from row to row, or
    at which what is the same along a row is loaded once for it."""
    size, anchors = kernel.rows, kernel.anchors.values()
    is_plain = all(
        product(a.space) == size and not (a.reduces or a.scans or a.scatters) for a in anchors
    )
    if size.low < 1 or kernel.columns != 1 or not kernel.stores or not is_plain:
        return None
    anchor = kernel.stores[0].anchor
    strides = dense_strides(anchor.shape, kernel.placement.orders[anchor])
    widths, patterns = sorted(strides, key=lambda stride: stride.typical), patterns_of(kernel)
    for pattern in patterns:
        if pattern.streams and pattern.step(kernel.row).typical >= _NEAR:
            for columns in widths:
                fits = 8 <= columns.typical <= size.typical // 8 and size % columns == 0
                if fits and pattern.step(kernel.row, columns) == 1:
                    return columns
    row, width = kernel.row, next((width.constant or 0 for width in widths if width != 1), 0)
    if width >= _LONG_ROW and width % 8 and all(p.step(row) == 1 for p in patterns if p.streams):
        per_row = (p.step(row, width - 1) == 0 and p.step(row, width) != 0 for p in patterns)
        return as_expr(width) if any(per_row) and size.typical >= width * _MANY_ROWS else None
    return None

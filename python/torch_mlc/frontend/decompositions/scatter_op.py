"""Creating `mlc.scatter`."""

from dataclasses import dataclass

import torch
from torch_mlir import ir

from torch_mlc.frontend.decompositions.gathers import Picks, index_operands
from torch_mlc.frontend.decompositions.registry import Declined
from torch_mlc.frontend.fx.metadata import Layout
from torch_mlc.frontend.tensors.tensor import Tensor
from torch_mlc.ir import builder, graph_builder


@dataclass(frozen=True)
class Scatter:
    updates: Tensor
    picks: Picks
    adds: bool = False

    def __post_init__(self) -> None:
        if not self.picks or not self.updates.numel:
            raise Declined("its destination is a scalar, or it has no updates")
        if self.adds and self.updates.dtype == torch.bool:
            raise Declined("it accumulates bools")

    def into(self, destination: ir.Value) -> ir.Value:
        indices, affine_map = index_operands(self.updates.shape, self.picks)
        combine = ir.StringAttr.get("add" if self.adds else "replace")
        operands = [[self.updates.builtin], [destination], indices]
        attributes = {"map": affine_map, "combine": combine}
        return builder.segmented("mlc.scatter", operands, [destination.type], attributes).result

    def onto(self, old: Tensor) -> Tensor:
        """A changed copy."""
        return Tensor(old.shape, old.dtype, self.into(stored(old).builtin))


def stored(x: Tensor) -> Tensor:
    memory = graph_builder.materialize(x.builtin, Layout.dense(x.dtype, x.shape).spec())
    return Tensor(x.shape, x.dtype, memory)

"""Distributed shared memory."""

from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.ir import builder
from torch_mlc.ir.buffers import element_bytes
from torch_mlc.ir.module import code_modules
from torch_mlc.ir.passes import Pass
from torch_mlc.ir.rewriting import erase, nested_operations

# NVVM's address spaces for the shared memory of this block, and of the whole cluster.
_OWN, _CLUSTER = "!llvm.ptr<3>", "!llvm.ptr<7>"


@dataclass(frozen=True)
class ClusterToNvvm(Pass):
    """Lowers a store into another block's shared memory.

    mlc.cluster_store(%v, %buffer, %i, %rank)   ->   llvm.store %v, (nvvm.mapa %address, %rank)
    """

    name = "mlc-cluster-to-nvvm"

    def run(self, module: ir.Module) -> None:
        for code in code_modules(module):
            for op in [op for op in nested_operations(code) if op.name == "mlc.cluster_store"]:
                with ir.InsertionPoint(op), op.location:
                    _store(*op.operands)
                erase(op)


def _store(vector: ir.Value, buffer: ir.Value, index: ir.Value, rank: ir.Value) -> None:
    i32, item = builder.integer_type(32), element_bytes(vector.type.element_type)
    start = builder.value("memref.extract_aligned_pointer_as_index", [buffer], index.type)
    offset = builder.value("arith.muli", [index, builder.constant(index.type, item)])
    address = builder.cast("arith.index_cast", builder.value("arith.addi", [start, offset]), i32)
    own = builder.value("llvm.inttoptr", [address], ir.Type.parse(_OWN))
    block = builder.cast("arith.index_cast", rank, i32)
    remote = builder.value("nvvm.mapa", [own, block], ir.Type.parse(_CLUSTER))
    builder.create("llvm.store", [vector, remote], [], {"alignment": builder.integer_attr(item)})

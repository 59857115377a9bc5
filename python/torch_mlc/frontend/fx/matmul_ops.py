"""The ops that are matmuls or convolutions, and when eager on a GPU may compute them in TF32."""

from collections.abc import Callable

import torch
from torch import fx

from torch_mlc.aten_facts import CONVOLUTION, CONVOLUTION_BACKWARD, MATMULS
from torch_mlc.frontend.fx.metadata import traced_value
from torch_mlc.frontend.fx.origins import op_name
from torch_mlc.torch_private.flags import convolution_precision, cudnn_enabled, matmul_precision

_MATMULS = {*MATMULS, "mlc.add_product.default"}
_GEMVS = ("aten.mv", "aten.addmv", "aten.dot")  # cuBLAS multiplies these exactly.


def is_matmul(node: fx.Node) -> bool:
    return node.op == "call_function" and str(node.target) in _MATMULS


def allows_tf32(node: fx.Node) -> bool:
    """Whether eager on a GPU may round this matmul's factors to TF32, as the flags are now."""
    reader = _tf32_reader(node)
    return reader is not None and reader()


def tf32_readers(graph: fx.Graph) -> list[Callable[[], bool]]:
    """Only for the flags that have a say in the graph, since they are read at every call."""
    readers = map(_tf32_reader, filter(is_matmul, graph.nodes))
    return [reader for reader in dict.fromkeys(readers) if reader]


def _tf32_reader(node: fx.Node) -> Callable[[], bool] | None:
    """Each of these ops has a factor as its second argument."""
    if traced_value(node.args[1]).dtype != torch.float32:  # type: ignore[arg-type]
        return None
    if str(node.target) in (CONVOLUTION, CONVOLUTION_BACKWARD):
        return convolutions_allow_tf32
    return None if op_name(node) in _GEMVS else _matmuls_allow_tf32


def _matmuls_allow_tf32() -> bool:
    return matmul_precision() == "tf32"


def convolutions_allow_tf32() -> bool:
    is_allowed = convolution_precision() == "tf32"
    return is_allowed and cudnn_enabled()


TF32_READERS = (_matmuls_allow_tf32, convolutions_allow_tf32)

"""The ops that take fp8. It is a type to store and to multiply matrices in: eager has next to no
arithmetic on it, so any other op is left to the library, to run or to refuse."""

from typing import Any

import torch
from torch import fx

from torch_mlc.frontend.decompositions.matmuls import matmul
from torch_mlc.frontend.decompositions.registry import Declined, decomposes
from torch_mlc.frontend.fx.dtypes import FLOATS_8
from torch_mlc.frontend.fx.library_ops import is_view
from torch_mlc.frontend.fx.metadata import Layout, traced_value
from torch_mlc.frontend.fx.origins import op_name
from torch_mlc.frontend.tensors.tensor import Tensor
from torch_mlc.runtime.library import flatten

_TAKING = {
    *(f"aten.{name}" for name in ("_to_copy", "clone", "copy", "_unsafe_view", "cat", "stack")),
    *(f"aten.{name}" for name in ("embedding", "index", "index_select", "slice_scatter", "zeros")),
    *("prims.convert_element_type", "mlc.scaled_mm"),
}


def decline_fp8_arithmetic(node: fx.Node) -> None:
    values: list[Any] = flatten([*map(traced_value, (node, *node.all_input_nodes))])
    has_fp8 = any(isinstance(item, torch.Tensor) and item.dtype in FLOATS_8 for item in values)
    if has_fp8 and not is_view(node) and op_name(node) not in _TAKING:
        raise Declined("it is not generated for fp8")


@decomposes("mlc.scaled_mm")
def scaled_mm(
    out: Layout,
    lhs: Tensor,
    rhs: Tensor,
    lhs_scale: Tensor,
    rhs_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    is_fast: bool,
) -> Tensor:
    product = matmul("mm", lhs, rhs, is_fast) * lhs_scale * rhs_scale
    return product if bias is None else product + bias.widened().reshape([out.shape[1]])

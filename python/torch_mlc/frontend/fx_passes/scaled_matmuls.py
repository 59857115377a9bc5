"""Gives the matmuls of fp8 and of int8 that can be generated an op of ours, whichever way they were
spelt."""

from typing import Any

import torch
from torch import Tensor, fx

from torch_mlc.frontend.fx.dtypes import FLOATS_8, FLOATS_16
from torch_mlc.frontend.fx.metadata import traced_value
from torch_mlc.frontend.fx.own_ops import define
from torch_mlc.torch_private.ops import INT_MM, SCALED_MM, SCALED_MM_V2, schema_of

# The recipes of `F.scaled_mm` that have one scale for a tensor, and one for each row.
_BY_TENSOR, _BY_ROW = 0, 1


def _meaning(
    lhs: Tensor,
    rhs: Tensor,
    lhs_scale: Tensor,
    rhs_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    is_fast: bool,
) -> Tensor:
    if lhs.is_cuda and lhs_scale.dtype == torch.float32:  # Eager's sums are not those of f32.
        return SCALED_MM(lhs, rhs, lhs_scale, rhs_scale, bias, None, dtype, is_fast)
    product = (lhs.float() @ rhs.float()) * lhs_scale * rhs_scale
    return (product if bias is None else product + bias).to(dtype)


_SCALED = define(
    "scaled_mm(Tensor lhs, Tensor rhs, Tensor lhs_scale, Tensor rhs_scale, Tensor? bias,"
    " ScalarType out_dtype, bool is_fast) -> Tensor",
    _meaning,
    lambda lhs, rhs, *rest: lhs.new_empty((lhs.shape[0], rhs.shape[1]), dtype=rest[3]),
)
_INTEGER = define("int_mm(Tensor lhs, Tensor rhs) -> Tensor", lambda *factors: INT_MM(*factors))


def take_scaled_matmuls(graph: fx.Graph) -> None:
    """Those with scales by block, or a result in fp8, stay with the library."""
    for target in (SCALED_MM, SCALED_MM_V2):
        for node in graph.find_nodes(op="call_function", target=target):
            if arguments := _arguments(node):
                node.target, node.args, node.kwargs = _SCALED, arguments, {}
    for node in graph.find_nodes(op="call_function", target=INT_MM):
        if all(traced_value(factor).dtype == torch.int8 for factor in node.all_input_nodes):
            node.target = _INTEGER


def _arguments(node: fx.Node) -> tuple[Any, ...] | None:
    names = (parameter.name for parameter in schema_of(node.target).arguments)
    given: dict[str, Any] = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    factors, scales = (given["self"], given["mat2"]), [given["scale_a"], given["scale_b"]]
    if node.target is SCALED_MM_V2:
        recipes = [*given["recipe_a"], *given["recipe_b"]]
        is_plain = not any(
            [*given["swizzle_a"], *given["swizzle_b"], *given.get("contraction_dim", ())]
        )
        if not is_plain or recipes not in ([_BY_TENSOR] * 2, [_BY_ROW] * 2):
            return None
        scales = [own for (own,) in scales]
    result, (left, right) = traced_value(node), map(traced_value, scales)
    by_rows = (left.shape, right.shape) == ((result.shape[0], 1), (1, result.shape[1]))
    by_tensor = all(scale.numel() == 1 and scale.ndim <= 2 for scale in (left, right))
    is_generated = (
        (by_tensor or by_rows)
        and all(traced_value(factor).dtype in FLOATS_8 for factor in factors)
        and left.dtype == right.dtype == torch.float32
        and result.dtype in (*FLOATS_16, torch.float32)
        and given.get("scale_result") is None
    )
    settings = given.get("bias"), result.dtype, given.get("use_fast_accum", False)
    return (*factors, *scales, *settings) if is_generated else None

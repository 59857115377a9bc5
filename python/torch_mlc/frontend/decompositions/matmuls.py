"""Matmuls and GEMVs. What is added to one, or scales it, comes before rounding."""

from collections.abc import Callable

from torch_mlc.frontend.decompositions.registry import Declined, decomposes
from torch_mlc.frontend.fx.dtypes import Number
from torch_mlc.frontend.fx.metadata import Layout
from torch_mlc.frontend.tensors.contraction import contract
from torch_mlc.frontend.tensors.tensor import Tensor
from torch_mlc.indexing import Index
from torch_mlc.ir.graph_builder import Indices

# The axes of the two factors and of the result, as for `einsum`.
AXES = {
    **dict.fromkeys(("mm", "addmm"), ("mk", "kn", "mn")),
    **dict.fromkeys(("bmm", "baddbmm"), ("bmk", "bkn", "bmn")),
    **dict.fromkeys(("mv", "addmv"), ("mk", "k", "m")),
    "addbmm": ("bmk", "bkn", "mn"),
    "dot": ("k", "k", ""),
}


def matmul(
    name: str, left: Tensor, right: Tensor, is_approximate: bool, keeps_bytes: bool = False
) -> Tensor:
    first, second, result = AXES[name]
    sizes = dict(zip(first + second, left.shape + right.shape, strict=True))
    loops = list(dict.fromkeys(result + first))

    def indices(point: Index) -> Indices:
        i, j, k = ([point[loops.index(axis)] for axis in axes] for axes in AXES[name])
        return i, j, k

    # Tracing has shown that the sizes agree, though it may have spelt them differently.
    left, right = (
        x.view([sizes[axis] for axis in axes], lambda i: i)
        for x, axes in ((left, first), (right, second))
    )
    shape, extents = ([sizes[axis] for axis in axes] for axes in (result, loops))
    return contract(left, right, shape, extents, indices, is_approximate, keeps_bytes)


def _need_one_dtype(*operands: Tensor) -> None:
    """Tracing lets mixed dtypes pass. The library's error names them."""
    if len({operand.dtype for operand in operands}) > 1:
        raise Declined("its operands differ in dtype, which eager refuses")


def _rule(name: str) -> Callable[..., Tensor]:
    def multiply(out: Layout, left: Tensor, right: Tensor, *, tf32: bool) -> Tensor:
        _need_one_dtype(left, right)
        return matmul(name, left, right, tf32)

    def multiply_and_add(
        out: Layout, bias: Tensor, *factors: Tensor, beta: Number, alpha: Number, tf32: bool
    ) -> Tensor:
        _need_one_dtype(bias, *factors)
        left, right = factors
        product = matmul(name, left, right, tf32)
        product = product * alpha if left.numel else product
        if product.like(beta).literal == 0:  # Not even a NaN in the bias counts then.
            return product
        return product + bias.widened().to(product.dtype) * beta

    return multiply_and_add if "add" in name else multiply


for _name in AXES:
    decomposes(f"{_name}.default", takes_empty=True)(_rule(_name))


@decomposes("mlc.add_product")
def add_product(
    out: Layout, total: Tensor | None, left: Tensor, right: Tensor, *, tf32: bool
) -> Tensor:
    product = matmul("mm", left, right, tf32)
    return product if total is None else product + total


@decomposes("mlc.int_mm")
def int_mm(out: Layout, left: Tensor, right: Tensor) -> Tensor:
    return matmul("mm", left, right, is_approximate=False, keeps_bytes=True)

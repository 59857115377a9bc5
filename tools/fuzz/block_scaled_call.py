"""A matmul of fp8 with scales by block for a program's line: PyTorch's op when it is traced, and
else its meaning. Eager has the op on a Hopper alone."""

import torch
from torch import Tensor

BLOCK = 128


def block_scaled_mm(x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor) -> Tensor:
    """`x @ w.T`, of integers."""
    if torch.compiler.is_compiling():
        factors = x.to(torch.float8_e5m2), w.to(torch.float8_e4m3fn).T
        return torch._scaled_mm(*factors, x_scales, w_scales.T, out_dtype=torch.float32)
    return _dequantized(x, x_scales) @ _dequantized(w, w_scales).T


def _dequantized(codes: Tensor, scales: Tensor) -> Tensor:
    lines, k = codes.shape
    by_line = scales if len(scales) == lines else scales.repeat_interleave(BLOCK, 0)[:lines]
    return codes * by_line.repeat_interleave(BLOCK, 1)[:, :k]

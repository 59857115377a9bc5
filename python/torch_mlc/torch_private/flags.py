"""Readers of torch's global flags. They are far quicker than `torch.backends`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import _C, get_default_dtype, set_default_dtype

deterministic_algorithms = _C._get_deterministic_algorithms
fills_uninitialized_memory = _C._get_deterministic_fill_uninitialized_memory
matmul_precision = partial(_C._get_fp32_precision_getter, "cuda", "matmul")
convolution_precision = partial(_C._get_fp32_precision_getter, "cuda", "conv")
recurrent_precision = partial(_C._get_fp32_precision_getter, "cuda", "rnn")
cudnn_enabled = _C._get_cudnn_enabled
cudnn_benchmark = _C._get_cudnn_benchmark
cudnn_deterministic = _C._get_cudnn_deterministic


def _guarded_by_dynamo() -> str:
    return _C._dynamo.guards.GlobalStateGuard().__getstate__()  # type: ignore[return-value]


CUBLAS_16_BIT = (
    _C._get_cublas_allow_fp16_reduced_precision_reduction,
    _C._get_cublas_allow_bf16_reduced_precision_reduction,
    _C._get_cublas_allow_fp16_accumulation,
)
ATTENTION_BACKENDS = (
    _C._get_flash_sdp_enabled,
    _C._get_mem_efficient_sdp_enabled,
    _C._get_cudnn_sdp_enabled,
    _C._get_math_sdp_enabled,
    _C._get_math_sdp_allow_fp16_bf16_reduction,
)
READ_BY_TRACING = (
    *(
        _guarded_by_dynamo,
        fills_uninitialized_memory,
        _C._get_mkldnn_enabled,
        _C._get_nnpack_enabled,
    ),
    *(matmul_precision, convolution_precision, recurrent_precision, *CUBLAS_16_BIT),
    *(cudnn_enabled, cudnn_benchmark, cudnn_deterministic),
    *(*ATTENTION_BACKENDS, _C._get_sdp_priority_order),
)

_SWITCHES = (
    "deterministic_fill_uninitialized_memory",
    "mkldnn_enabled",
    "nnpack_enabled",
    "cudnn_enabled",
    "cudnn_benchmark",
    "cudnn_deterministic",
)
_ATTENTION = ("flash", "mem_efficient", "cudnn", "math")
SHAPING_GRAPHS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    *((getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")) for name in _SWITCHES),
    *(
        (read, getattr(_C, f"_set_sdp_use_{name}"))
        for read, name in zip(ATTENTION_BACKENDS, _ATTENTION, strict=False)
    ),
    (_C._get_math_sdp_allow_fp16_bf16_reduction, _C._set_math_sdp_allow_fp16_bf16_reduction),
    (_C._get_sdp_priority_order, _C._set_sdp_priority_order),
    (deterministic_algorithms, _C._set_deterministic_algorithms),
    (get_default_dtype, set_default_dtype),
)
"""Those that can change which ops are traced, each with its writer."""

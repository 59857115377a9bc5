"""Readers of torch's global flags. They are far quicker than `torch.backends`."""

from functools import partial

from torch import _C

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

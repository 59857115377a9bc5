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

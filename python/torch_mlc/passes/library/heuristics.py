"""Which problems run faster as our kernels than as library calls, without measuring."""

from torch_mlc.analysis.match_attention import MAX_HEAD, MAX_SPLIT_HEAD, gains_by_splitting
from torch_mlc.passes.library.problems import LibraryProblem
from torch_mlc.passes.scheduling.matmul_schedules import MIN_K, is_worth_splitting
from torch_mlc.targets.description import Target

# Past this, a weight's gradient is faster in cuBLAS: by up to 7% of a training step.
_MAX_SUMMED_ROWS = 5120
# Tensor cores take this much of M, N and K at a time.
_MIN_SIZE = 16
# Up to here an f32 matmul is bound by latency, and ours saves the kernels around cuBLAS's.
_SMALL_MACS, _SMALL_K = 1 << 25, 1024
_WIDE_HEAD, _FEW_ROWS = 256, 64
_NARROW_HEAD, _FEW_ATTENTION_MACS, _MANY_SCORES = 64, 1 << 26, 1 << 28

UNPROVEN = "it is large, and no timing on this GPU has shown a generated kernel to be faster"


def reason_it_is_no_kernel(problem: LibraryProblem, target: Target) -> str | None:
    """Why it must be a library call, whatever the autotuner might find."""
    if not target.is_gpu:
        what = "attention is" if problem.kind == "attention" else "matmuls and convolutions are"
        return f"on a CPU, {what} left to PyTorch's libraries"
    return "it may be empty, as a generated matmul must not be" if problem.may_be_empty else None


def reason_to_call_library(problem: LibraryProblem, target: Target) -> str | None:
    """On a GPU, as the report is to give it. None if the problem should be generated."""
    if problem.kind == "depthwise" or problem.is_gathered:  # A library would need a copy of them.
        return None
    if (problem.kind, problem.k) == ("matmul", 1):  # An outer product is pointwise.
        return None
    if problem.kind == "attention":
        reason = _reason_to_call_attention(problem)
    else:
        reason = _reason_to_call_matmul(problem, target)
    is_known = target.has_tuned_matmuls or _is_light(problem, target)
    return reason or (None if is_known else UNPROVEN)


def _is_light(problem: LibraryProblem, target: Target) -> bool:
    """Whether memory or a launch takes longer than its arithmetic, even in an untuned kernel."""
    costs = target.costs
    rate = (
        costs.mma_macs * target.processors // (1 if problem.is_16_bit else 2 if problem.tf32 else 8)
    )
    return problem.macs <= rate * max(problem.bytes / costs.memory_bytes, costs.launch_cycles)


def _reason_to_call_matmul(problem: LibraryProblem, target: Target) -> str | None:
    if problem.kind == "filters' gradient" and _would_be_padded(problem, target):
        return None
    if problem.kind in ("transposed convolution", "filters' gradient"):
        return f"a generated {problem.kind} has not been tuned"
    if _is_small_f32(problem) or _is_weighted_sum(problem):
        return None
    if problem.dtype == "float32" and not problem.tf32:
        is_split = is_worth_splitting(problem.batch, problem.m, problem.n, problem.k, target)
        if is_split and "k" not in problem.varies:
            return None
        return "in exact f32 it is too small to gain by tensor cores, or too large to split"
    if not problem.is_16_bit and not problem.tf32:
        return f"generated matmuls take no {problem.dtype} to tensor cores"
    # cuBLAS reads such a batch an element at a time.
    if not problem.aligned and not (problem.batch > 1 and problem.is_16_bit):
        return "an operand cannot be read 16 bytes at a time"
    if "k" in problem.varies:
        return "the library chooses at each call how to split a K that changes"
    if problem.batch == 1 and 1 in (problem.m, problem.n):  # A GEMV, at the memory's speed.
        return None
    if problem.sums_rows and problem.k > _MAX_SUMMED_ROWS and problem.is_16_bit:
        return "cuBLAS is faster at a long sum over the rows of both operands"
    if problem.k < MIN_K or (problem.batch > 1 and 1 in (problem.m, problem.n)):
        return "the matmul is too narrow for tensor cores"
    is_grouped = problem.kind == "convolution" and problem.batch > 1
    if is_grouped and problem.n < _MIN_SIZE and problem.n.bit_count() == 1:
        return "cuDNN has kernels of its own for groups of so few channels"
    return None


def _reason_to_call_attention(problem: LibraryProblem) -> str | None:
    # What is not worth splitting is short or small, and so bound by latency or by memory.
    is_f32 = problem.dtype == "float32" and max(problem.k, problem.columns) <= MAX_SPLIT_HEAD
    if not problem.is_16_bit and not is_f32:
        return f"the library is faster at attention in {problem.dtype} with heads of this width"
    if problem.k > MAX_HEAD:
        return f"generated attention takes heads of up to {MAX_HEAD}"
    return None


def _is_split_attention(problem: LibraryProblem, target: Target) -> bool:
    is_exact = target.has_wgmma and problem.dtype == "float32" and not problem.tf32
    heads = problem.k, problem.columns or problem.k
    return is_exact and gains_by_splitting(problem.batch, problem.m, problem.n, heads)


def _would_be_padded(problem: LibraryProblem, target: Target) -> bool:
    """cuDNN pads a first layer's few channels to 8 at each tap, in kernels of its own."""
    is_fixed = not problem.varies
    return target.has_tuned_matmuls and problem.is_16_bit and is_fixed and not problem.aligned


def _is_weighted_sum(problem: LibraryProblem) -> bool:
    """A batch of short GEMVs is an ordinary reduction, which fuses with its operands."""
    is_short = problem.k < _MIN_SIZE and "k" not in problem.varies
    return (
        problem.kind == "matmul" and problem.batch > 1 and 1 in (problem.m, problem.n) and is_short
    )


def _is_small_f32(problem: LibraryProblem) -> bool:
    return (
        (problem.kind, problem.dtype, problem.batch) == ("matmul", "float32", 1)
        and problem.aligned
        and not (problem.tf32 or problem.varies)
        and _MIN_SIZE <= problem.k <= _SMALL_K
        and problem.macs <= _SMALL_MACS
    )


def gains_by_fusing_attention(scores: LibraryProblem, target: Target) -> bool:
    """Given the first matmul of attention that is written out. As library calls, the two would
    store all its scores. But f32 that is not split is slower than the library's, and a wide head's
    scores are computed twice. Those gain only where the scores are very few or very many."""
    if scores.is_16_bit and (scores.k <= _WIDE_HEAD or scores.m <= _FEW_ROWS):
        return True
    if _is_split_attention(scores, target):
        return True
    is_quick = scores.macs <= _FEW_ATTENTION_MACS or (scores.k <= _NARROW_HEAD and not scores.tf32)
    return is_quick or scores.batch * scores.m * scores.n >= _MANY_SCORES

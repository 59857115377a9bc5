"""What a user can do about a library call, by the words of its reason."""

_NOTHING = "None is needed: the library is the faster way here."

ADVICE = {
    "no timing on this GPU": "On that GPU, and with fixed sizes, the first call times both ways.",
    "on a CPU,": _NOTHING,
    "is faster": _NOTHING,
    "kernels of its own": _NOTHING,
    "the autotuner chose": _NOTHING,
    "has not been tuned": "autotune=True times a generated kernel against it.",
    "in exact f32": 'Use half precision, or torch.set_float32_matmul_precision("high").',
    "to tensor cores": "Use float32 or half precision.",
    "with heads of this width": "Use half precision.",
    "16 bytes at a time": "Pad the last size of each operand to a multiple of 8.",
    "too narrow": "Pad the inner size to 8 or more.",
    "a K that changes": "Keep the inner size fixed, with torch._dynamo.mark_static or by padding.",
    "it may be empty": "Rule out a size of zero, with torch._check(n > 0) or the min of a Dim.",
    "depends on the data": "Give the result a fixed size: take torch.where in place of a mask, or "
    "pass output_size to repeat_interleave.",
    "it indexes by a mask": "Take torch.where or masked_fill, whose results have a fixed size.",
    "known only at run time": "Keep the value in a tensor, and do not call item() on it.",
    "and the kernels run on": "Make the tensor on the model's device.",
    "complex": "Compute on real and imaginary parts, as from torch.view_as_real.",
    "it is a custom op": "If it is written in PyTorch, call its body, which is then fused.",
    "from PyTorch's generator": "Pass no generator, and see docs/random.md for the rest.",
    "deterministic algorithms": "Turn them off, if updates may be added in any order.",
    "its range is not given": "Pass min and max.",
    "PyTorch chose this attention kernel": "Leave out sdpa_kernel, and see docs/training.md.",
    "by default it is generated on sm_90": "Meet those conditions, or pass library_calls=False.",
    "collective": "None is needed: communication is always a call.",
    "outside any graph": "Remove the graph break before it.",
}
_OTHERWISE = "If profile=True shows that it is slow, spell it with ops that docs/coverage.md lists."


def advice_for(reason: str) -> str:
    return next((text for words, text in ADVICE.items() if words in reason), _OTHERWISE)

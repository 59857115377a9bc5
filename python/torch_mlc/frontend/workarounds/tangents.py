"""AOTAutograd copies each incoming gradient into its result's strides. If the result's elements
share memory, as the windows of `unfold` do, the gradient's would overwrite one another."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch_mlc.torch_private.tracing import PlainTensorMeta


def any_overlaps(tangents: Iterable[Any]) -> bool:
    layouts = (each.memory_format for each in tangents if isinstance(each, PlainTensorMeta))
    return any(x and x.size and x.stride and _may_overlap(x.size, x.stride) for x in layouts)


def _may_overlap(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    reach = 0
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False

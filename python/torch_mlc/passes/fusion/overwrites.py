"""Which inputs of a kernel its results may be written over."""

from collections import defaultdict

from torch_mlc.analysis.accesses import BY_OPERAND
from torch_mlc.analysis.kernel.fused_kernel import FusedKernel
from torch_mlc.analysis.kernel.summary import MIN_STENCIL
from torch_mlc.analysis.kernel.updates import separate_updates
from torch_mlc.indexing import product


def overwritable_inputs(kernel: FusedKernel) -> dict[int, list[int]]:
    """For each result, the inputs of which every element is read only by the thread that writes
    the result's element at the same address. A thread stores after its last load of a point."""
    has_results = len(kernel.buffers) > len(kernel.inputs)
    if kernel.is_bundled or not has_results or separate_updates(kernel):
        return {}
    offsets = defaultdict(set)
    for buffer, offset in kernel.loads():
        offsets[buffer].add(offset)
    # A stencil may get patches, which reach past an edge into what other threads write.
    if any(len(own) >= MIN_STENCIL for own in offsets.values()) and kernel.columns == 1:
        return {}
    found: dict[int, list[int]] = defaultdict(list)
    count = len(kernel.inputs)
    for store in kernel.stores:
        # What belongs to a row, or to a result that ends early, is read by other threads too.
        is_shared = product(store.anchor.shape) != kernel.rows * kernel.columns
        if store.buffer >= count and not is_shared and store.anchor.op.name not in BY_OPERAND:
            dtype, own = kernel.buffers[store.buffer].dtype, {kernel.store_offset(store)}
            found[store.buffer - count] = [
                buffer
                for buffer in sorted(offsets)
                if offsets[buffer] == own and kernel.buffers[buffer].dtype == dtype
            ]
    return found

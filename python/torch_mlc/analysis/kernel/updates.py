"""The independent parts of a kernel that horizontal fusion made."""

from collections.abc import Hashable
from typing import NamedTuple

from torch_mlc.analysis.kernel.anchors import Anchor
from torch_mlc.analysis.kernel.fused_kernel import FusedKernel, Store
from torch_mlc.indexing import product

# With no more, it is quicker to have one block's loads for all of them in flight at once.
_FEW_ELEMENTS = 1 << 22


class Update(NamedTuple):
    size: int
    stores: list[Store]


def separate_updates(kernel: FusedKernel) -> list[Update]:
    """Empty unless the kernel does several unrelated things, which are in place or else large."""
    anchors, written = kernel.anchors.values(), {store.buffer for store in kernel.stores}
    is_pointwise = kernel.columns == 1 and not kernel.is_bundled and kernel.rows != 1
    is_in_place = all(buffer < len(kernel.inputs) for buffer in written)
    if not is_pointwise or not (is_in_place or kernel.rows.hint * len(written) > _FEW_ELEMENTS):
        return []
    if any(a.reduces or a.scans or a.scatters or not product(a.shape).constant for a in anchors):
        return []
    leaders: dict[Hashable, Hashable] = {}

    def leader(key: Hashable) -> Hashable:
        while key in leaders:
            key = leaders[key]
        return key

    def relate(anchor: Anchor, other: Hashable) -> None:
        if leader(anchor) != leader(other):
            leaders[leader(other)] = leader(anchor)

    # A load that they share may be why they were merged, but an optimizer's are of scalars.
    shared = written if is_in_place else range(len(kernel.inputs))
    buffers = {kernel.inputs[buffer]: buffer for buffer in shared}
    for anchor in anchors:
        for value, _ in anchor.reads:
            if value in kernel.anchors or value in buffers:
                relate(anchor, kernel.anchors.get(value) or buffers[value])
    for store in kernel.stores:
        relate(store.anchor, store.buffer)
    related: dict[Hashable, list[Store]] = {}
    for store in kernel.stores:
        related.setdefault(leader(store.anchor), []).append(store)
    updates = [
        Update(max(product(s.anchor.shape).high for s in own), own) for own in related.values()
    ]
    return updates if len(updates) > 1 else []

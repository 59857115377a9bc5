"""What kernels would cost that are not yet built."""

import copy
from collections import ChainMap
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from dataclasses import replace

from torch_mlir import ir

from torch_mlc.analysis.kernel.access_patterns import Pattern
from torch_mlc.analysis.kernel.anchors import Anchor
from torch_mlc.analysis.kernel.placement import Placement
from torch_mlc.analysis.kernel.summary import Stored, Summary, summarize
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import ONE, Shape, delinearize, linearize, product
from torch_mlc.ir.buffers import dtype_of
from torch_mlc.passes.scheduling.search import best_choice
from torch_mlc.plan import ITEMSIZES, TensorSpec
from torch_mlc.targets.description import Target


class Drafts:
    """`specs` has the values that are in memory, and `strides` those of any that is stored."""

    def __init__(
        self,
        specs: Mapping[ir.Value, TensorSpec],
        strides: Mapping[ir.Value, Shape],
        shapes: Shapes,
        target: Target,
    ) -> None:
        self._specs: MutableMapping[ir.Value, TensorSpec] = dict(specs)
        self._strides, self._shapes = strides, shapes
        self.target, self._known = target, dict[Hashable, Summary]()

    def with_specs(self, specs: Mapping[ir.Value, TensorSpec]) -> "Drafts":
        """As if these values lay otherwise."""
        other = copy.copy(self)
        other._specs = ChainMap(dict(specs), self._specs)
        return other

    def spec_of(self, value: ir.Value) -> TensorSpec:
        if value not in self._specs:
            dtype, shape = dtype_of(value.type.element_type), self._shapes.of(value)
            self._specs[value] = TensorSpec(dtype, shape, self._strides[value])
        return self._specs[value]

    def summary(self, anchors: Sequence[Anchor], placement: Placement, stored: Stored) -> Summary:
        own = {anchor.value for anchor in anchors}

        def loaded(value: ir.Value) -> TensorSpec | None:
            return None if value in own else self.spec_of(value)

        return summarize(anchors, placement, stored, loaded, self._shapes)

    def cycles(
        self, anchors: Sequence[Anchor], placement: Placement, stored: Sequence[Anchor]
    ) -> float:
        """Under the best schedule."""
        return best_choice(self.summary_of(anchors, placement, stored), self.target).cycles

    def copy_cycles(self, old: TensorSpec, new: TensorSpec) -> float:
        """Of a kernel that only changes a tensor's layout."""
        order = sorted(range(len(new.shape)), key=lambda axis: -new.strides[axis].hint)
        bare = Summary(product(new.shape), ONE, (), axes=tuple(new.shape[axis] for axis in order))
        point, size = delinearize(bare.row, new.shape, order), ITEMSIZES[new.dtype]
        patterns = (
            Pattern(
                linearize(point, spec.strides),
                size,
                spec.alignment,
                True,
                bool(n),
                n,
                bare.rows.hint,
            )
            for n, spec in enumerate((new, old))
        )
        return best_choice(replace(bare, patterns=tuple(patterns)), self.target).cycles

    def summary_of(
        self, anchors: Sequence[Anchor], placement: Placement, stored: Sequence[Anchor]
    ) -> Summary:
        """Each layer of a model repeats the last, and is known at once."""
        numbers = {anchor.value: number for number, anchor in enumerate(anchors)}
        key = tuple(
            (
                *(anchor.space, placement.orders[anchor], anchor.instructions),
                anchor in stored and self.spec_of(anchor.value),
                *(
                    (numbers.setdefault(v, len(numbers)), self.spec_of(v), i)
                    for v, i in anchor.reads
                ),
            )
            for anchor in anchors
        )
        if key not in self._known:
            specs = [(anchor, self.spec_of(anchor.value)) for anchor in stored]
            self._known[key] = self.summary(anchors, placement, specs)
        return self._known[key]

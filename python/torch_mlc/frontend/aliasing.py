"""Noticing that a mutated argument shares its storage with another.

A functional graph is right only for the overlaps that it was traced with, and Dynamo does not
guard on them: `a.add_(1); return b * 2` depends on whether `b` is a view of `a`.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from itertools import compress
from typing import Any

import torch

_storage = torch._C._storage_address  # type: ignore[attr-defined]


class SharedStorage:
    def __init__(self, example: Sequence[Any], mutated: Collection[int]) -> None:
        self._has_storage = [
            isinstance(item, torch.Tensor) and torch._C._has_storage(item) for item in example
        ]
        self._mutated = [position for position in mutated if self._has_storage[position]]
        self._traced = self.pattern(example)

    def is_as_traced(self, arguments: Sequence[Any]) -> bool:
        return self.pattern(arguments) == self._traced

    def pattern(self, arguments: Sequence[Any]) -> Hashable:
        """Where each argument lies that shares a mutated storage. Empty, as a rule."""
        storages = list(map(_storage, compress(arguments, self._has_storage)))
        if len(set(storages)) == len(storages):
            return ()
        counts = Counter(storages)
        shared = {s for s in (_storage(arguments[i]) for i in self._mutated) if counts[s] > 1}
        tensors = compress(enumerate(arguments), self._has_storage)
        return tuple(
            (position, storages.index(storage), t.storage_offset(), t.shape, t.stride())
            for (position, t), storage in zip(tensors, storages, strict=True)
            if storage in shared
        )

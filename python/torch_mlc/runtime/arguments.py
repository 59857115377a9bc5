"""Makes a run's arguments lie in memory as its kernels expect."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_mlc.plan import FULL_ALIGNMENT
from torch_mlc.runtime.tensors import TensorLayout
from torch_mlc.torch_private.tensors import check_like

_address = torch.Tensor.data_ptr


class Conformer:
    """Arguments like those of the last call are checked all at once, in native code."""

    def __init__(self, slots: Sequence[int], layouts: Mapping[int, TensorLayout]) -> None:
        self._slots, self._layouts = slots, layouts
        self._recent: tuple[Callable[..., bool], list[int], list[int]] | None = None

    def __call__(self, values: list[Any]) -> None:
        """Replaces those that kernels cannot read as they are."""
        if recent := self._recent:
            are_alike, plain, others = recent
            tensors = [*map(values.__getitem__, plain)]
            if are_alike(*tensors) and not math.gcd(*map(_address, tensors)) % FULL_ALIGNMENT:
                self._conform(values, others)
                return
        given = values.copy()
        self._conform(values, self._slots)
        plain, others = [], []
        for slot in self._slots:
            is_plain = values[slot] is given[slot] and not _address(given[slot]) % FULL_ALIGNMENT
            (plain if is_plain else others).append(slot)
        self._recent = check_like(map(given.__getitem__, plain)), plain, others

    def _conform(self, values: list[Any], slots: Sequence[int]) -> None:
        for slot in slots:
            values[slot] = self._layouts[slot].conform(values[slot], f"argument {slot}")

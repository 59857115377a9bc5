"""Autocast as it is now, for tracing that comes later."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_DEVICES = ("cpu", "cuda")


class AutocastState:
    def __init__(self) -> None:
        self._by_device = {
            device: (torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in _DEVICES
        }

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            for device, (dtype, is_on) in self._by_device.items():
                if is_on or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, dtype, enabled=is_on))
            yield

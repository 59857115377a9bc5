"""Autocast, functorch's transforms and the profiler."""

import torch
from torch.utils._python_dispatch import _disable_current_modes

profiled = torch._C._profiler._RecordFunctionFast
without_dispatch_modes = _disable_current_modes
without_autocast = torch._C._DisableAutocast
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_under_functorch = torch._C._are_functorch_transforms_active


def is_in_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled

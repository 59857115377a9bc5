"""Defines ops in the `mlc` namespace, which tracing cannot see into."""

from collections.abc import Callable
from typing import Any

import torch

LIBRARY = torch.library.Library("mlc", "FRAGMENT")


def define(schema: str, meaning: Callable[..., Any], fake: Callable[..., Any] | None = None) -> Any:
    """Kernels come from the op's decomposition. Its `meaning` serves for `verify`, as a last
    resort, and without a `fake` for tracing."""
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, meaning, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mlc::{name}", fake or meaning, lib=LIBRARY)
    return getattr(torch.ops.mlc, name).default

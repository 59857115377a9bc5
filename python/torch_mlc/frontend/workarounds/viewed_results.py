"""AOTAutograd gives a result that is a view a new version counter, so that it may be written.
If its base is saved, the backward pass would then read the new values without a word. A detached
view may be written too, and keeps the counter."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_mlc.torch_private.tensors import is_view
from torch_mlc.torch_private.tracing import takes_a_list

_Boxed = Callable[[list[Any]], list[Any]]


def with_versions_shared(forward: _Boxed, metadata: Any) -> _Boxed:
    if not metadata.unsafe_view_out_indices:
        return forward
    metadata.unsafe_view_out_indices.clear()
    return takes_a_list(lambda arguments: views_detached(forward(arguments)))


def views_detached(values: Iterable[Any]) -> list[Any]:
    return [x.detach() if isinstance(x, torch.Tensor) and is_view(x) else x for x in values]

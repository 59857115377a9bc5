"""Ops that stand for ATen's recurrent networks in inference, and that tracing cannot see into.

Tracing would unroll one over its steps, and again for each length.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_mlc.aten_facts import RECURRENT
from torch_mlc.frontend.fx.own_ops import define

_SETTINGS = (
    "Tensor[] params, bool has_biases, int num_layers, float dropout, bool train,"
    " bool bidirectional, bool batch_first"
)


def _empty(x: Tensor, hidden: Tensor | Sequence[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    """As in eager, time is the result's outermost axis in memory."""
    *_, is_bidirectional, is_batch_first = settings
    states = [hidden] if isinstance(hidden, Tensor) else hidden
    steps, batch = x.shape[int(is_batch_first)], states[0].shape[1]
    result = x.new_empty(steps, batch, states[0].shape[2] * (1 + is_bidirectional))
    last_states = (x.new_empty(state.shape) for state in states)
    return result.transpose(0, 1) if is_batch_first else result, *last_states


def _define(name: str) -> Any:
    hidden, last = ("Tensor[]", "Tensor, Tensor") if name == "lstm" else ("Tensor", "Tensor")
    schema = f"{name}(Tensor input, {hidden} hx, {_SETTINGS}) -> (Tensor, {last})"
    return define(schema, getattr(torch, name), _empty)


KEPT_RECURRENT = {function: _define(function.split(".")[1]) for function in RECURRENT}
"""By the name of the ATen function that each is run as."""

"""What AOTAutograd does around a plain graph, as data, and a function that does the same."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import increment_version

from torch_mlc.frontend.fx.metadata import is_plain_tensor
from torch_mlc.frontend.workarounds.viewed_results import views_detached
from torch_mlc.torch_private.modes import without_autocast

_Boxed = Callable[[list[Any]], list[Any]]


class Gradients(NamedTuple):
    """The forward graph gives its results and then what it saves. The backward graph takes the
    latter, and then a gradient for each result that has `strides`."""

    strides: tuple[tuple[int, ...] | None, ...]
    unreached: tuple[int, ...]
    """The arguments that get no gradient."""
    positions: tuple[int, ...]
    """Those of the gradients among the backward graph's arguments."""


def for_inference(forward: _Boxed, counted: Sequence[int]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        increment_version([arguments[position] for position in counted])
        with torch.no_grad(), without_autocast():
            return forward([*arguments])

    return run


def for_training(
    forward: _Boxed, backward: _Boxed, counted: Sequence[int], gradients: Gradients
) -> Callable[..., Any]:
    strides, was_deterministic = gradients.strides, torch.are_deterministic_algorithms_enabled()

    def differentiate(context: Any, *given: Any) -> tuple[Any, ...]:
        if torch.are_deterministic_algorithms_enabled() and not was_deterministic:
            raise RuntimeError("deterministic algorithms were turned on after the forward pass")
        pairs = zip(given, strides, strict=True)
        arguments = [*context.saved_tensors, *(_laid(x, s) for x, s in pairs if s is not None)]
        # The plan frees what nothing else holds. Compiled autograd gives a stand-in for a context.
        if isinstance(context, BackwardCFunction):
            context.maybe_clear_saved_tensors()  # type: ignore[attr-defined]
        if torch.is_grad_enabled():
            return _Last.apply(backward, torch.empty(0, requires_grad=True), *arguments)
        return (*backward(arguments),)

    def evaluate(context: Any, *arguments: Any) -> tuple[Any, ...]:
        with without_autocast():
            values = views_detached(forward([*arguments]))
        results = values[: len(strides)]
        context.save_for_backward(*values[len(strides) :])
        context.mark_non_differentiable(
            *(x for x, own in zip(results, strides, strict=True) if own is None)
        )
        context.set_materialize_grads(False)
        return (*results,)

    class CompiledFunction(torch.autograd.Function):
        forward = staticmethod(evaluate)
        backward = staticmethod(torch.compiler.disable(differentiate))

    def run(*given: Any) -> Any:
        arguments = [*given]
        increment_version([arguments[position] for position in counted])
        for position in gradients.unreached:
            arguments[position] = arguments[position].detach()
        with torch.enable_grad():
            return CompiledFunction.apply(*arguments)

    return run


def _laid(gradient: Any, strides: tuple[int, ...]) -> Any:
    if gradient is None or (is_plain_tensor(gradient) and gradient.stride() == strides):
        return gradient
    place = {"dtype": gradient.dtype, "device": gradient.device}
    return torch.empty_strided(gradient.shape, strides, **place).copy_(gradient)


class _Last(torch.autograd.Function):
    """A backward pass under `create_graph`, whose results would otherwise pass for constants."""

    @staticmethod
    def forward(context: Any, backward: _Boxed, _: torch.Tensor, *arguments: Any) -> Any:
        return (*backward([*arguments]),)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise RuntimeError("a compiled graph does not currently support double backward")

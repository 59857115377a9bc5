"""A graph that Dynamo has captured, once AOTAutograd has traced it or the cache has given it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.autograd.graph import increment_version

from torch_mlc.frontend.workarounds.aliasing import SharedStorage
from torch_mlc.jit.backward_pass import BackwardPass
from torch_mlc.jit.compiled_graph import CompiledGraph
from torch_mlc.jit.warm.wrapper import Gradients


@dataclass(frozen=True)
class Functionalized:
    run: Callable[..., Sequence[Any]]
    """Takes and gives what the captured graph does."""
    forward: CompiledGraph
    backwards: Sequence[BackwardPass]
    """One if any result takes a gradient, and otherwise none."""
    mutated: tuple[int, ...]
    """The positions of the arguments that may be written to."""
    keeps_arguments: bool
    """Whether `forward` has the captured graph's own arguments: none were merged or added."""
    is_bare: bool
    """Whether `run` adds nothing to `forward` but to tell autograd of the `counted` arguments."""
    counted: Sequence[int] = ()
    """The positions of those whose versions go up at each call."""
    digest: str = ""
    """Of what the forward graph saves, and where it reads sizes. Only if a warm start could stand
    in for `run`."""
    gradients: Gradients | None = None
    """What that needs for training."""
    is_cached: bool = False
    """Whether it has not been traced, and so cannot be compiled for another target."""


def callable_of(
    program: Functionalized, examples: Sequence[Any], otherwise: Callable[..., Any]
) -> Callable[..., Any]:
    """A call goes to `otherwise` if its mutated arguments do not overlap as the examples do."""
    forward, counted = program.forward, program.counted
    if not program.mutated:
        return (lambda *arguments: forward(list(arguments))) if program.is_bare else program.run

    storage = SharedStorage(examples, program.mutated)
    if not program.is_bare:
        run = program.run
        return lambda *given: (run if storage.is_as_traced(given) else otherwise)(*given)

    def bare(*arguments: Any) -> Any:
        """The GPU starts before the versions are counted, even those of a call that fails."""
        results = forward.replay_if_apart(arguments)
        if results is None and not storage.is_as_traced(arguments):
            return otherwise(*arguments)
        try:
            return forward(list(arguments)) if results is None else results
        finally:
            increment_version([arguments[position] for position in counted])

    forward.mutated = program.mutated
    return bare

"""The compiled graphs of one call, and the breaks between them."""

import copy
import re
from collections.abc import Callable, Container, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_mlc.errors import CompileError
from torch_mlc.explaining.eager_ops import EagerOps
from torch_mlc.frontend.fx_passes.control_flow import Subgraph
from torch_mlc.jit.direct.capture import same_random_numbers
from torch_mlc.jit.direct.capture_errors import refuse_unsuited_modules
from torch_mlc.jit.direct.reachable import restoring
from torch_mlc.jit.functionalized import Functionalized
from torch_mlc.jit.guards import tighten_guards
from torch_mlc.jit.own_backends import register_backend
from torch_mlc.jit.specialization import Specialization
from torch_mlc.jit.warm.late_tracing import traced
from torch_mlc.measure.accuracy import duplicate
from torch_mlc.measure.profiling import step_seconds
from torch_mlc.options import Options
from torch_mlc.report import GraphBreakReport, LibraryCallReport, Report, report_of
from torch_mlc.runtime.executable import Executable
from torch_mlc.torch_private.dynamo import without_hints
from torch_mlc.torch_private.modes import without_autocast
from torch_mlc.torch_private.tracing import disable_current_modes


@dataclass(frozen=True)
class Graph:
    """`seconds` has the time of each step of the plan, if it was profiled."""

    compiled: Specialization
    seconds: Sequence[float] = ()

    def report(self) -> Report:
        """With the graphs that its calls run, such as the branches of `torch.cond`."""
        plan, extras = self.compiled.plan, self.compiled.extras
        graphs = {
            slot: (extra.name, Graph(extra.compiled.specialize([])).report())
            for slot, extra in enumerate(extras, len(plan.arguments) - len(extras))
            if isinstance(extra, Subgraph)
        }
        return report_of(plan, graphs, self.seconds, self.compiled.sizes)


Parts = list[Graph | GraphBreakReport | LibraryCallReport]


class Passes(NamedTuple):
    """Each in the order in which it runs."""

    forward: Parts
    backward: Parts


def graph_of(program: Functionalized, arguments: Sequence[Any], profile: bool) -> Graph:
    compiled = program.forward.specialize(arguments if program.keeps_arguments else [])
    if not profile:
        return Graph(compiled)
    if compiled.target.is_gpu != (compiled.device.type == "cuda"):
        raise CompileError(f"kernels for {compiled.target.name} cannot be timed on CPU tensors")
    if not program.keeps_arguments:
        raise CompileError("a graph whose arguments overlap, or are of a subclass, cannot be timed")
    return _timed(compiled, arguments, program.mutated)


def _timed(compiled: Specialization, arguments: Sequence[Any], mutated: Container[int]) -> Graph:
    def copies() -> list[Any]:
        own = [duplicate(x) if n in mutated else x for n, x in enumerate(arguments)]
        return own + compiled.filled_extras(own)

    executable = Executable(compiled.plan, compiled.device).at(compiled.sizes)
    with torch.no_grad(), without_autocast():
        return Graph(compiled, step_seconds(executable, copies))


def _backward_of(program: Functionalized, arguments: Sequence[Any], profile: bool) -> list[Graph]:
    """With a gradient for every result that takes one. Timing it needs the saved activations, so
    both passes then run once, on copies."""
    if not profile or not program.backwards:
        return [Graph(each.without().specialize([])) for each in program.backwards]
    (backward,), found = program.backwards, []
    backward.observer = lambda graph, given: found.append(
        _timed(graph.specialize(given), given, ())
    )
    leaves = duplicate(arguments)
    given = [x.clone() if n in program.mutated else x for n, x in enumerate(leaves)]
    results = [*program.run(*given), *(given[n] for n in program.mutated)]
    if results := [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]:
        torch.autograd.backward(results, [torch.ones_like(x) for x in results])
    return found


def passes_of_one_graph(program: Functionalized, arguments: Sequence[Any], profile: bool) -> Passes:
    return Passes(
        [graph_of(program, arguments, profile)], [*_backward_of(program, arguments, profile)]
    )


_FOUND = ContextVar[Passes]("found")


def graphs_under_dynamo(
    model: Callable[..., Any],
    call: tuple[Sequence[Any], Mapping[str, Any]],
    options: Options,
    *,
    profile: bool,
    trains: bool,
) -> Passes:
    """Only running a model shows which graphs follow a break. It runs in eager, on copies of the
    arguments, and all that it can reach is put back, with the random state."""
    refuse_unsuited_modules(model)
    args, kwargs = duplicate(call)
    token = _FOUND.set(found := Passes([], []))
    try:
        with (
            torch.set_grad_enabled(trains),
            torch.random.fork_rng(),
            same_random_numbers(),
            restoring(model),
            without_hints(),
            EagerOps(found.forward.append),
        ):
            torch.compile(model, backend=_backend(options, profile))(*args, **kwargs)
    finally:
        _FOUND.reset(token)
    return found


@cache  # Dynamo traces again for each new backend, and only so many times.
def _backend(options: Options, profile: bool) -> Callable[..., Any]:
    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        tighten_guards()
        end: Any = module.compile_subgraph_reason
        eager = fx.GraphModule(module, copy.deepcopy(module.graph))
        program = traced(module, inputs, options)

        @disable_current_modes()
        def run(*arguments: Any) -> Any:
            forward, backward = _FOUND.get()
            forward.append(graph_of(program, arguments, profile))
            backward[:0] = _backward_of(program, arguments, profile)
            if end.graph_break:
                places = tuple(f"{frame.filename}:{frame.lineno}" for frame in end.user_stack[-1:])
                forward.append(GraphBreakReport(_reason(end.reason), places))
            return eager(*arguments)

        return run

    register_backend(backend, library_calls=options.library_calls)
    return backend


def _reason(text: str) -> str:
    """Dynamo's has a title, an explanation, and then hints and a trace."""
    if text.startswith("generic_jump"):
        return "the code branches on a tensor's value"
    explanation = re.search(r"Explanation: (.+)", text)
    return (explanation[1] if explanation else text.strip().partition("\n")[0]).removesuffix(".")

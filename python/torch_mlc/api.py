"""The functions that `torch_mlc` exports."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch_mlc.driver.build import COUNTERS, start_early
from torch_mlc.frontend.compiled_model import CompiledModel
from torch_mlc.frontend.control_flow import Subgraph
from torch_mlc.frontend.recompiles import RECOMPILES
from torch_mlc.frontend.specialization import Specialization
from torch_mlc.options import parse_options
from torch_mlc.report import RecompileReport, Report, report_of


def compile(
    model: Callable[..., Any],
    example_args: Sequence[Any],
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> CompiledModel:
    """Compiles a module or a function as one graph, for arguments shaped like the examples.

    The result is called like `model`, and reads the weights anew at every call. Options:

    - `target`: "cpu", or a GPU such as "sm_90". By default, the device of the arguments.
    - `library_calls`: if false, every matrix product and convolution is generated, and an op that
      would still be left to PyTorch raises `CompileError`.
    - `autotune`: time several schedules for each kernel, and products against the library.
    - `verify`: run eager beside every call, and raise `CompileError` if a kernel differs from it.
    - `dynamic_shapes`: as for `torch.export`, the dimensions and integers that may change.
    """
    if not callable(model):
        raise TypeError(f"model must be a module or a function, not {type(model).__name__}")
    if not isinstance(example_args, tuple | list):
        kind = type(example_args).__name__
        raise TypeError(f"example_args must be a tuple of arguments, such as (x,), not a {kind}")
    dynamic_shapes = options.pop("dynamic_shapes", None)
    chosen = parse_options(options)
    start_early()
    return CompiledModel(model, example_args, example_kwargs or {}, chosen, dynamic_shapes)


def explain(
    model: Callable[..., Any],
    example_args: Sequence[Any],
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Compiles for inference as `compile` does, runs nothing, and reports each kernel with the
    ops fused into it, and each library call with its reason."""
    compiled = compile(model, example_args, example_kwargs, **options)
    own = tuple(entry for entry in RECOMPILES if entry.function == compiled.function)
    return replace(_report(compiled.inference), recompiles=own)


def _report(compiled: Specialization) -> Report:
    """With the graphs that its calls run, such as the branches of `torch.cond`."""
    plan, extras = compiled.plan, compiled.extras
    graphs = {
        slot: (extra.name, _report(extra.compiled.specialize([])))
        for slot, extra in enumerate(extras, len(plan.arguments) - len(extras))
        if isinstance(extra, Subgraph)
    }
    return report_of(plan, graphs)


def recompiles() -> list[RecompileReport]:
    """Each time that this process compiled a function again, with its `function` and `cause`."""
    return list(RECOMPILES)


def counters() -> dict[str, int]:
    """What this process has done so far.

    - `graphs_compiled` and `kernels_compiled` count those that were not in the cache.
    - `cache_hits` counts what was: whole graphs, and for other graphs kernels and tuned choices.
    """
    return dict(COUNTERS)

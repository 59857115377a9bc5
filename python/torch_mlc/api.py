"""The functions that `torch_mlc` exports."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torch_mlc.driver.build import COUNTERS, start_early
from torch_mlc.errors import CompileError, NotOneGraph
from torch_mlc.explaining.graphs import Graph, Parts, Passes, graph_of, graphs_under_dynamo
from torch_mlc.explaining.page import page_of
from torch_mlc.jit.direct.compiled_model import CompiledModel
from torch_mlc.jit.recompiles import RECOMPILES, name_of
from torch_mlc.options import parse_options
from torch_mlc.report import RecompileReport, Report
from torch_mlc.torch_private.dynamo import uncompiled


def compile(
    model: Callable[..., Any],
    example_args: Sequence[Any],
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> CompiledModel:
    """Compiles a module or a function as one graph, for arguments shaped like the examples.

    The result is called like `model`, and reads the weights anew at every call. Options:

    - `target`: "cpu", or a GPU such as "sm_90". By default, the device of the arguments.
    - `library_calls`: if false, every matmul and convolution is generated, and an op that
      would still be left to PyTorch raises `CompileError`.
    - `autotune`: time several schedules for each kernel, and matmuls against the library.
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
    """Compiles for inference as `compile` does, and reports each kernel with the ops fused into it,
    and each library call with its reason. With `profile=True`, it also times each. With
    `backward=True`, it compiles for training, and the report has a second one as its `backward`.

    A model that is trained, is not one graph, or that `torch.compile` has wrapped, is traced as
    that would, and run once. The report then has its graph breaks too.
    """
    profile, trains = (_flag(options, name) for name in ("profile", "backward"))
    call, inner = (example_args, example_kwargs or {}), uncompiled(model)
    title = getattr(inner, "__name__", type(inner).__name__)
    passes = None
    if inner is model and not trains:
        with suppress(*[NotOneGraph] * ("dynamic_shapes" not in options)):
            program = compile(model, *call, **options)._program_for(*call)
            passes = Passes([graph_of(*program, profile)], [])
    if passes is None:
        chosen = parse_options(options)
        passes = graphs_under_dynamo(inner, call, chosen, profile=profile, trains=trains)
    if trains and not passes.backward:
        raise CompileError(f"backward=True, but no result of {title} requires a gradient")
    backward = _report_of(f"{title}, backward", passes.backward) if trains else None
    own = tuple(entry for entry in RECOMPILES if entry.function == name_of(inner))
    return _report_of(title, passes.forward, recompiles=own, backward=backward)


def _flag(options: dict[str, Any], name: str) -> bool:
    if not isinstance(value := options.pop(name, False), bool):
        raise CompileError(f"{name} must be True or False, not {value!r}")
    return value


def _report_of(title: str, parts: Parts, **fields: Any) -> Report:
    steps = [s for p in parts for s in (p.report().steps if isinstance(p, Graph) else [p])]
    target = next((p.compiled.target.name for p in parts if isinstance(p, Graph)), "no target")
    report = Report(target, tuple(steps), **fields)
    return replace(report, _page=cache(partial(page_of, title, report, parts)))


def recompiles() -> list[RecompileReport]:
    """Each time that this process compiled a function again, with its `function` and `cause`."""
    return list(RECOMPILES)


def counters() -> dict[str, int]:
    """What this process has done so far.

    - `graphs_compiled` and `kernels_compiled` count those that were not in the cache.
    - `cache_hits` counts what was: whole graphs, and for other graphs kernels and tuned choices.
    """
    return dict(COUNTERS)

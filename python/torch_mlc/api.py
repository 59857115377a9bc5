"""The functions that `torch_mlc` exports."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torch_mlc.driver.build import COUNTERS
from torch_mlc.errors import CompileError, NotOneGraph
from torch_mlc.explaining.graphs import (
    Graph,
    Parts,
    Passes,
    graphs_under_dynamo,
    passes_of_one_graph,
)
from torch_mlc.explaining.meta import has_meta, standing_in
from torch_mlc.explaining.page import page_of
from torch_mlc.jit.direct.compiled_model import CompiledModel
from torch_mlc.jit.recompiles import RECOMPILES, name_of, unnoted
from torch_mlc.options import parse_options
from torch_mlc.report import RecompileReport, Report
from torch_mlc.runtime.devices import likely_gpu
from torch_mlc.torch_private.dynamo import uncompiled, without_hints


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
    _check_call(model, example_args)
    dynamic_shapes = options.pop("dynamic_shapes", None)
    chosen = parse_options(options)
    return CompiledModel(model, example_args, example_kwargs or {}, chosen, dynamic_shapes)


def explain(
    model: Callable[..., Any],
    example_args: Sequence[Any],
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Compiles for inference as `torch.compile` does, and reports each kernel with the ops fused
    into it, and each library call with its reason. With `profile=True`, it also times each. With
    `backward=True`, it compiles for training, and the report has a second one as its `backward`.

    A model that is trained, wrapped or not one graph is run once. The report then has its graph
    breaks too. One on the meta device is never run. What `compile` returned is reported as it runs.
    """
    profile, trains = (_flag(options, name) for name in ("profile", "backward"))
    call = example_args, example_kwargs or {}
    inner = model._model if isinstance(model, CompiledModel) else uncompiled(model)
    title = getattr(inner, "__name__", type(inner).__name__)
    _check_call(inner, example_args)
    with unnoted():
        if isinstance(model, CompiledModel):
            if options:
                raise CompileError(
                    f"a compiled model has its options, and cannot take {[*options]}"
                )
            passes = passes_of_one_graph(*model._program_for(*call, trains), profile)
        elif has_meta(inner, call):
            passes = _passes_on_meta(inner, call, options, profile, trains)
        elif inner is not model:
            chosen = parse_options(options)
            passes = graphs_under_dynamo(inner, call, chosen, profile=profile, trains=trains)
        else:
            passes = _passes(inner, call, options, profile, trains)
    if trains and not passes.backward:
        raise CompileError(f"backward=True, but no result of {title} requires a gradient")
    backward = _report_of(f"{title}, backward", passes.backward) if trains else None
    own = tuple(entry for entry in RECOMPILES if entry.function == name_of(inner))
    return _report_of(title, passes.forward, recompiles=own, backward=backward)


def _passes(model: Any, call: Any, options: dict[str, Any], profile: bool, trains: bool) -> Passes:
    if not trains:
        with suppress(*[NotOneGraph] * ("dynamic_shapes" not in options)):
            return _one_graph(model, call, options, profile, trains)
    return graphs_under_dynamo(model, call, parse_options(options), profile=profile, trains=trains)


def _passes_on_meta(
    model: Any, call: Any, options: dict[str, Any], profile: bool, trains: bool
) -> Passes:
    if profile:
        raise CompileError("a model on the meta device cannot be timed")
    options = options | {"target": options.get("target") or likely_gpu()}
    try:
        with standing_in(model, call) as real:
            return _one_graph(model, real, options, profile, trains)
    except NotOneGraph as error:
        cause = error.message.partition(", so it is not one graph")[0]
        message = f"{cause}; what follows that graph break is known only from a run on real tensors"
        raise CompileError(message, error.location) from None


def _one_graph(
    model: Any, call: Any, options: dict[str, Any], profile: bool, trains: bool
) -> Passes:
    """Only `compile` takes `dynamic_shapes`, so with those the graph is the one that it makes."""
    given = dict(options)
    shapes = given.pop("dynamic_shapes", None)
    args, kwargs = call
    with without_hints():
        compiled = CompiledModel(
            model, args, kwargs, parse_options(given), shapes, whole=bool(shapes)
        )
        return passes_of_one_graph(*compiled._program_for(args, kwargs, trains), profile)


def _check_call(model: Any, example_args: Any) -> None:
    if not callable(model):
        raise TypeError(f"model must be a module or a function, not {type(model).__name__}")
    if not isinstance(example_args, tuple | list):
        kind = type(example_args).__name__
        raise TypeError(f"example_args must be a tuple of arguments, such as (x,), not a {kind}")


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

"""Closes the gaps in Dynamo's guards, through which a changed model would run as it was."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import compress
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from torch_mlc.frontend.fx.metadata import is_plain_tensor
from torch_mlc.torch_private.dynamo import (
    AttributeMutationExisting,
    GlobalStateSource,
    GuardBuilder,
    InstructionTranslator,
    UserDefinedObjectVariable,
    callback_handler,
    dynamo_config,
    get_closure_vars,
    tls,
)
from torch_mlc.torch_private.tensors import check_like
from torch_mlc.torch_private.tracing import ChainedSource

WEIGHT_CHANGED = "a weight has another dtype, device, shape, strides or need for gradients"


def tighten_guards(checks_weights: bool = True) -> None:
    """For the frame that Dynamo is compiling, whose guards it builds after calling the backend.
    A caller that can still turn back when it has the graph's arguments checks them more cheaply."""
    if getattr(tls, "current_tx", None) is None:
        return
    output = InstructionTranslator.current_tx().output
    _guard_methods(output)
    _guard_key_orders(output)
    if checks_weights:
        _guard_weights(output)
    patch = ExitStack()
    patch.enter_context(
        dynamo_config.patch(skip_nnmodule_hook_guards=False)
    )  # A module's first hook.

    def restore(_: object) -> None:
        patch.close()
        # The list is being walked, so it is replaced and not edited.
        others = [each for each in callback_handler.end_callbacks if each is not restore]
        callback_handler.end_callbacks = others

    callback_handler.end_callbacks.insert(0, restore)  # Patches are undone latest first.


def skipped_arguments(graph: fx.Graph) -> list[bool]:
    """Before torch 2.13, Dynamo skips a tensor whose dict has not changed, and so misses
    `model.half()` and `requires_grad_`. Without that it would walk every module's attributes."""
    skips = dynamo_config.use_recursive_dict_tags_for_guards or torch.__version__ < "2.13"
    return [
        skips
        and _is_fixed_tensor(node.meta.get("example_value"))
        and not node.meta["grapharg"].pass_arg_as_tensor
        and isinstance(node.meta["grapharg"].source, ChainedSource)
        for node in graph.find_nodes(op="placeholder")
    ]


def _guard_weights(output: Any) -> None:
    nodes = compress(output.graph.find_nodes(op="placeholder"), skipped_arguments(output.graph))
    sources = [node.meta["grapharg"].source for node in nodes]

    def check_for(builder: Any) -> Callable[[Any], bool]:
        check = check_like(map(builder.get, sources))
        read = _reader_of(sources, get_closure_vars() | {"G": builder.scope["G"]})
        return lambda scope: check(*read(scope))

    if sources:
        _add_last(output, check_for, WEIGHT_CHANGED)


def _add_last(output: Any, check_for: Callable[[Any], Callable[[Any], bool]], failure: str) -> None:
    """A check of the frame's locals that runs after Dynamo's own guards have passed. A guard in
    the tree of a module's attributes could keep Dynamo from skipping that module."""

    def add(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_epilogue_lambda_guard(check_for(builder), [failure], None)

    output.guards.add(GlobalStateSource().make_guard(add))


def _reader_of(sources: Sequence[Any], names: dict[str, Any]) -> Any:
    """A function of a frame's locals that gives the sources' values, and takes each step once."""
    variables: dict[str, str] = {}
    lines = ["def read(L):"]

    def variable_for(source: Any) -> str:
        while isinstance(source, ChainedSource) and source.name == source.base.name:
            source = source.base
        if (step := source.name) not in variables:
            if isinstance(source, ChainedSource):
                step = step.replace(source.base.name, variable_for(source.base), 1)
            variables[source.name] = f"v{len(variables)}"
            lines.append(f" {variables[source.name]} = {step}")
        return variables[source.name]

    values = ", ".join(map(variable_for, sources))
    exec("\n".join([*lines, f" return {values},"]), names)
    return names["read"]


def _is_fixed_tensor(example: Any) -> bool:
    return is_plain_tensor(example) and not has_free_symbols(example)


def _guard_key_orders(output: Any) -> None:
    """Dynamo checks all the keys of a dict that is unpacked with `**`, but not their order."""
    whole = (guard for guard in output.guards if guard.create_fn is GuardBuilder.DICT_KEYS_MATCH)
    output.guard_on_key_order.update(guard.originating_source for guard in whole)


def _guard_methods(output: Any) -> None:
    """Dynamo checks an object's class, but not that the class still has the same methods."""
    traced = set(output.tracing_context.traced_code)
    kinds = {
        type(variable.value)
        for variable in output.side_effects.id_to_variable.values()
        if isinstance(variable, UserDefinedObjectVariable)
        and variable.source
        and isinstance(variable.mutation_type, AttributeMutationExisting)
    }
    owners, names = [], []
    for kind in kinds:
        members = {name: item for base in kind.__mro__[::-1] for name, item in vars(base).items()}
        for name, member in members.items():
            if inspect.isfunction(member) and member.__code__ in traced:
                owners.append(kind)
                names.append(name)
    methods, missing = [*map(getattr, owners, names)], [None] * len(names)

    def are_same(scope: Any) -> bool:
        return [*map(getattr, owners, names, missing)] == methods

    if methods:
        _add_last(output, lambda _: are_same, "a class has another method")

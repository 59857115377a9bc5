"""Closes the gaps in Dynamo's guards, through which a changed model would run as it was."""

import inspect
from contextlib import ExitStack
from typing import Any

from torch._dynamo import config
from torch._dynamo.callback import callback_handler
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, TypeSource
from torch._dynamo.symbolic_convert import InstructionTranslator, tls
from torch._dynamo.variables import UserDefinedObjectVariable
from torch._dynamo.variables.base import AttributeMutationExisting

# By default Dynamo misses a module's first hook, and torch 2.11 misses `model.half()` and
# `requires_grad_`, since neither changes the dict that holds the parameter.
_NO_SHORTCUTS = {
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
}


def tighten_guards() -> None:
    """For the frame that Dynamo is compiling, whose guards it builds after calling the backend."""
    if getattr(tls, "current_tx", None) is None:
        return
    output = InstructionTranslator.current_tx().output
    _guard_methods(output)
    _guard_key_orders(output)
    patch = ExitStack()
    patch.enter_context(config.patch(_NO_SHORTCUTS))

    def restore(_: object) -> None:
        patch.close()
        # The list is being walked, so it is replaced and not edited.
        others = [each for each in callback_handler.end_callbacks if each is not restore]
        callback_handler.end_callbacks = others

    callback_handler.end_callbacks.insert(0, restore)  # Patches are undone latest first.


def _guard_key_orders(output: Any) -> None:
    """Dynamo checks all the keys of a dict that is unpacked with `**`, but not their order."""
    whole = (guard for guard in output.guards if guard.create_fn is GuardBuilder.DICT_KEYS_MATCH)
    output.guard_on_key_order.update(guard.originating_source for guard in whole)


def _guard_methods(output: Any) -> None:
    """Dynamo checks an object's class, but not that the class still has the same methods."""
    traced = set(output.tracing_context.traced_code)
    sources = {
        type(variable.value): variable.source
        for variable in output.side_effects.id_to_variable.values()
        if isinstance(variable, UserDefinedObjectVariable)
        and variable.source
        and isinstance(variable.mutation_type, AttributeMutationExisting)
    }
    for kind, source in sources.items():
        members = {name: item for base in kind.__mro__[::-1] for name, item in vars(base).items()}
        for name, member in members.items():
            if inspect.isfunction(member) and member.__code__ in traced:
                method = AttrSource(TypeSource(source), name)
                install_guard(method.make_guard(GuardBuilder.ID_MATCH))

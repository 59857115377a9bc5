"""What a traced call does to Python objects that outlive it, which a saved file could not do."""

import re
from typing import Any

from torch_mlc.torch_private.dynamo import (
    AttributeMutationNew,
    TorchFunctionModeStackVariable,
    ValueMutationNew,
    modified_variables,
)

_MISSING = object()


def lasting_effects(output: Any) -> list[str]:
    """Each in words, from Dynamo's `OutputGraph`. Storing the value that was there is none."""
    effects, scope = output.side_effects, {"L": output.local_scope, "G": output.global_scope}
    found = ["draws from Python's `random`"] * bool(output.random_calls)
    for variable in modified_variables(effects):
        if isinstance(variable.mutation_type, AttributeMutationNew | ValueMutationNew):
            continue
        if isinstance(variable, TorchFunctionModeStackVariable):
            # It has no name, and counts as modified even if each mode that was entered was left.
            modes = [id(mode.value) for mode in variable.symbolic_stack]
            is_restored = modes == [*map(id, output.torch_function_mode_stack)]
            found += ["changes the active torch function modes"] * (not is_restored)
            continue
        name = variable.source.name
        stores = effects.store_attr_mutations.get(variable)
        if stores is None:
            changed = [] if _holds(variable, _look_up(name, scope)) else [name]
        else:
            places = {f"{name}.{attribute}": value for attribute, value in stores.items()}
            changed = [at for at, value in places.items() if not _holds(value, _look_up(at, scope))]
        found += ["changes " + re.sub(r"^L\['(\w+)'\]", r"\1", place) for place in changed]
    return found


def _look_up(name: str, scope: dict[str, Any]) -> Any:
    """A source's name is the expression that finds it, apart from those that need helpers."""
    try:
        return eval(name, scope)
    except (AttributeError, LookupError, NameError, SyntaxError, TypeError):
        return _MISSING


def _holds(variable: Any, old: Any) -> bool:
    if not variable.is_python_constant():
        return False
    new = variable.as_python_constant()
    return new is old or (type(new) is type(old) and repr(new) == repr(old))

"""How tensors lie among a call's arguments and results, as JSON that names no class."""

from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_mlc.errors import CompileError

_PLAIN = (type(None), bool, int, str)


@dataclass(frozen=True)
class Numbered:
    """Stands for a tensor."""

    number: int


def write_tree(
    item: Any,
    name: str,
    is_argument: bool,
    number: Callable[[torch.Tensor], Numbered] | None = None,
) -> Any:
    """An argument is only compared, so any value can be kept as its text. `number` gives what
    stands for a real tensor."""

    def inner(part: Any) -> Any:
        return write_tree(part, name, is_argument, number)

    if number and isinstance(item, torch.Tensor):
        item = number(item)
    if isinstance(item, Numbered):
        return {"tensor": item.number}
    if isinstance(item, Mapping) and all(type(key) in _PLAIN for key in item):
        return {"dict": [[key, inner(part)] for key, part in item.items()]}
    # Named tuples have this, and so have torch's own results, such as that of `max`.
    if isinstance(item, tuple) and hasattr(item, "__match_args__"):
        return {"tuple": [*map(inner, item)], "fields": item.__match_args__}
    if isinstance(item, tuple | list):
        return {"tuple" if isinstance(item, tuple) else "list": [*map(inner, item)]}
    if is_argument and "Numbered(" not in repr(item):
        return {"text": repr(item)}
    if type(item) in (*_PLAIN, float):
        return {"float": item.hex()} if isinstance(item, float) else {"value": item}
    raise CompileError(
        f"{name} holds a {type(item).__name__}, which a saved model cannot have without its "
        "source: use tensors, numbers, tuples, lists and dicts"
    )


def builder_of(tree: Any) -> Callable[[Sequence[Any]], Any]:
    """Makes the result of the tensors."""
    if "tensor" in tree:
        return lambda tensors: tensors[tree["tensor"]]
    if "dict" in tree:
        named = [(key, builder_of(part)) for key, part in tree["dict"]]
        return lambda tensors: {key: build(tensors) for key, build in named}
    if "tuple" in tree or "list" in tree:
        parts = [*map(builder_of, tree.get("tuple", tree.get("list")))]
        kind: Any = list if "list" in tree else tuple
        if "fields" in tree:
            kind = namedtuple("Result", tree["fields"])._make  # type: ignore[attr-defined]
        return lambda tensors: kind([build(tensors) for build in parts])
    value = float.fromhex(tree["float"]) if "float" in tree else tree["value"]
    return lambda _: value


def tensors_in(tree: Any, item: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Those of an argument, with their names. Raises an error if it is unlike the example."""
    if "tensor" in tree:
        if not isinstance(item, torch.Tensor):
            raise TypeError(f"argument {name}: expected a tensor, but got {type(item).__name__}")
        yield name, item
    elif "text" in tree:
        if repr(item) != tree["text"]:
            raise ValueError(f"argument {name}: the model was saved for {tree['text']}")
    elif "dict" in tree:
        keys = [key for key, _ in tree["dict"]]
        if not isinstance(item, Mapping) or item.keys() != {*keys}:
            where = f"argument {name}" if name else "the arguments"
            raise TypeError(f"{where}: expected exactly {', '.join(map(repr, keys))}")
        if tree.get("ordered") and [*item] != keys:
            order = ", ".join(map(repr, keys))
            raise TypeError(f"argument {name}: the model was saved for the order {order}")
        for key, part in tree["dict"]:
            yield from tensors_in(part, item[key], f"{name}[{key!r}]" if name else repr(key))
    else:
        parts = tree.get("tuple", tree.get("list"))
        if not isinstance(item, tuple | list) or len(item) != len(parts):
            raise TypeError(f"argument {name}: expected a sequence of {len(parts)}")
        for number, pair in enumerate(zip(parts, item, strict=True)):
            yield from tensors_in(*pair, f"{name}[{number}]")

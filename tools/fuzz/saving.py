"""Saves a program for examples that lie otherwise than its arguments, and runs the file."""

import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor

import torch_mlc

from .program import Program, storage_of
from .reference import Reference

# What a loaded model may say of arguments that it could not serve.
_REFUSALS = ("is written to, and overlaps", "depends on its strides")


def check_saved(program: Program, reference: Reference, options: dict[str, Any]) -> str | None:
    function, before = program.function(), reference.fresh_arguments()
    function(*(after := reference.fresh_arguments()).values())
    written = {storage_of(t) for t in after.values() if t._version}
    examples = [
        tensor.clone() if storage_of(after[name]) in written else _expanded(tensor)
        for name, tensor in before.items()
    ]
    try:
        function(*(example.clone() for example in examples))
    except RuntimeError:  # Such as a `view` that only the real strides allow.
        return None
    with tempfile.TemporaryDirectory() as folder:
        torch_mlc.compile(function, examples, **options).save(path := Path(folder, "program.mlc"))
        loaded = torch_mlc.load(path)
    arguments = reference.fresh_arguments()
    try:
        results = loaded(*arguments.values())
    except ValueError as error:
        if any(refusal in str(error) for refusal in _REFUSALS):
            return None
        raise
    for name, tensor in arguments.items():
        has_changed = not tensor.isclose(before[name], 0, 0, equal_nan=True).all()
        if has_changed and not tensor._version:
            return f"{name} was written to, and autograd was not told"
    return reference.judge(arguments, results, only_values=True)


def _expanded(tensor: Tensor) -> Tensor:
    return tensor[:1].clone().expand(tensor.shape) if tensor.ndim else tensor.clone()

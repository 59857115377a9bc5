"""The guards on a graph's symbolic sizes. Tracing adds some, which a warm start must add too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torch_mlc.torch_private.tensors import has_symbolic_sizes


def examples_of(module: fx.GraphModule) -> list[Any]:
    """Dynamo's fake tensors and symbolic numbers."""
    return [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]


def concrete(inputs: Sequence[Any]) -> list[Any]:
    return [each.node.hint if isinstance(each, torch.SymInt) else each for each in inputs]


class SizeGuards:
    def __init__(self, module: fx.GraphModule) -> None:
        examples = enumerate(examples_of(module))
        self._symbolic = {position: each for position, each in examples if _is_symbolic(each)}
        first = next(iter(self._symbolic.values()), None)
        owner = first.node if isinstance(first, torch.SymInt) else getattr(first, "fake_mode", None)
        self.shape_env: Any = owner and owner.shape_env

    def text(self) -> str:
        """All that have been added so far, as an expression of torch's."""
        values = [*self._symbolic.values()]
        return (values and self.shape_env.produce_guards_expression(values)) or ""

    def add(self, text: str, inputs: Sequence[Any]) -> bool:
        """Only if the `inputs` pass them."""
        if not text:
            return True
        evaluate, given = self.shape_env.evaluate_guards_expression, concrete(inputs)
        passes = evaluate(text, [given[position] for position in self._symbolic])
        return bool(passes and evaluate(text, [*self._symbolic.values()]))


def _is_symbolic(example: Any) -> bool:
    is_tensor = isinstance(example, torch.Tensor)
    return has_symbolic_sizes(example) if is_tensor else isinstance(example, torch.SymInt)

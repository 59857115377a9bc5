"""Runs an ATen graph in PyTorch node by node, twice over: as it is, and in float64."""

import operator
from collections.abc import Callable, Container, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx

from torch_mlc.frontend.fx.random_ops import DRAWS
from torch_mlc.frontend.fx.traced_ops import named_arguments
from torch_mlc.jit.verify.effects import Effects
from torch_mlc.measure.accuracy import duplicate
from torch_mlc.torch_private.ops import OpOverload
from torch_mlc.torch_private.tensors import pytree

aten = torch.ops.aten

Correct = Callable[[int, fx.Node, Any, Any], tuple[Any, Any]]
"""Sees a node's position, the node and its two values, and gives the two to go on with."""

_SORTS = (aten.sort.default, aten.sort.stable, aten.topk.default)
_UNINITIALIZED = {aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted}
_UNINITIALIZED |= {aten.new_empty, aten.new_empty_strided}


class ReferenceRun:
    """Works on copies. `eager` and `exact` hold the values of the live nodes, and in the end those
    of the arguments and of the output node. `called` has the positions of the library calls."""

    def __init__(
        self,
        module: fx.GraphModule,
        arguments: Sequence[Any],
        effects: Effects,
        called: Container[int | None],
    ) -> None:
        generated = (node for n, node in enumerate(module.graph.nodes) if n not in called)
        self._sorts = {node for node in generated if node.target in _SORTS}
        self._module, self._effects = module, effects
        inputs = module.graph.find_nodes(op="placeholder")
        self.eager = dict(zip(inputs, duplicate(list(arguments)), strict=True))
        self.exact = dict(zip(inputs, duplicate(list(arguments), widen=True), strict=True))

    def run(self, correct: Correct) -> None:
        nodes = list(self._module.graph.nodes)
        last_users = {used: node for node in nodes for used in node.all_input_nodes}
        for position, node in enumerate(nodes):
            if node.op == "placeholder":
                continue
            eager = self._evaluate(node, self.eager)
            if getattr(node.target, "overloadpacket", None) in _UNINITIALIZED:
                eager.zero_()
            exact = self._exactly(node, eager)
            self.eager[node], self.exact[node] = correct(position, node, eager, exact)
            for used in node.all_input_nodes:
                if last_users[used] is node and used.op != "placeholder":
                    del self.eager[used], self.exact[used]

    def _evaluate(self, node: fx.Node, values: dict[fx.Node, Any], *, widen: bool = False) -> Any:
        if node in self._effects.results:
            return self._effects.replay(node, values)
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(self._module)
        call: Any = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        args, kwargs = fx.node.map_aggregate(call, _wide_dtype) if widen else call
        if node in self._sorts:
            return _in_stable_order(args[0], named_arguments(node), values)
        if widen and node.target is aten._grouped_mm.default:
            return _grouped_mm(*args, **kwargs)
        return args[0] if node.op == "output" else node.target(*args, **kwargs)  # type: ignore[operator]

    def _exactly(self, node: fx.Node, eager: Any) -> Any:
        """Takes over eager's value where float64 cannot give a better one, or would go its own
        way: for integers, random numbers and functions that we do not know."""
        if node.op == "output" or node.target is operator.getitem:
            return self._evaluate(node, self.exact)
        leaves = pytree.tree_leaves(eager)
        if _is_deterministic(node.target) and any(map(_is_inexact, leaves)):
            try:
                return widened(self._evaluate(node, self.exact, widen=True))
            except RuntimeError:  # Such as fused attention, which has no float64 kernel.
                if node.target is aten.copy_.default:
                    raise
        return widened(eager)


def _in_stable_order(x: Tensor, given: dict[str, Any], values: dict[fx.Node, Any]) -> Any:
    """Of the orders that eager allows, the one that our kernels give."""
    dim, falls = given["dim"], given.get("largest", given.get("descending"))
    # A GPU's radix sort puts a NaN whose sign is set below everything, though `topk` does not.
    keys = x.masked_fill(x.isnan(), torch.nan) if x.is_floating_point() else x
    order = keys.sort(stable=True, dim=dim, descending=bool(falls)).indices
    whole = x.gather(dim, order), order
    if "k" not in given or not x.ndim:
        return whole
    count = values[k] if isinstance(k := given["k"], fx.Node) else k
    return tuple(each.narrow(dim, 0, count).contiguous() for each in whole)


def _grouped_mm(
    left: Tensor, right: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """Eager has none in float64. The last group takes the rest of the rows, as in our kernels."""
    if offs is None:
        return left @ right
    if left.ndim == 3:
        return _grouped_mm(right.T, left.mT, offs).T
    if right.ndim == 3:
        parts = left.tensor_split(offs[:-1].tolist())
        return torch.cat([part @ weight for part, weight in zip(parts, right, strict=True)])
    return torch.stack([left[:, a:b] @ right[a:b] for a, b in pairwise([0, *offs.tolist()])])


def _is_deterministic(target: Any) -> bool:
    return (
        isinstance(target, OpOverload)
        and target.namespace in ("aten", "prims", "mlc")
        and torch.Tag.nondeterministic_seeded not in target.tags
        and target not in DRAWS
        and target.overloadpacket not in _UNINITIALIZED
        and target is not aten.view.dtype
    )


def _is_inexact(item: Any) -> bool:
    return isinstance(item, Tensor) and (item.is_floating_point() or item.is_complex())


def _wide_dtype(item: Any) -> Any:
    if isinstance(item, torch.dtype) and (item.is_floating_point or item.is_complex):
        return torch.complex128 if item.is_complex else torch.float64
    return item


def widened(value: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda t: t.to(_wide_dtype(t.dtype)), value)

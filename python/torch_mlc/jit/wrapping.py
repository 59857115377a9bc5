"""Reads from AOTAutograd's metadata whether it does only plain things around a graph."""

from typing import Any

import torch
from torch import fx

from torch_mlc.frontend.fx.metadata import traced_value
from torch_mlc.frontend.training.unused_results import gradient_positions
from torch_mlc.jit.warm.wrapper import Gradients


def restores_nothing(traced: Any) -> bool:
    """Whether the graph makes all the writes itself, and gives no alias."""
    return (
        not traced.mutated_inp_runtime_indices
        and not any(i.mutates_metadata or i.mutates_storage_metadata for i in traced.input_info)
        and not any(info.mutation_inductor_storage_resize for info in traced.input_info)
        and traced.num_outputs_aliased == 0
        and traced.grad_enabled_mutation is None
    )


def plain_gradients(traced: Any, backward: fx.Graph) -> Gradients | None:
    """None unless only tensors pass between the passes, each checked for later writes."""
    arguments = [*map(traced_value, backward.find_nodes(op="placeholder"))]
    positions, results = gradient_positions(backward), traced.output_info
    saved = len(arguments) - sum(info.requires_grad for info in results)
    is_plain = (
        all(isinstance(each, torch.Tensor) for each in arguments)
        and all(issubclass(info.raw_type, torch.Tensor) for info in results)
        and positions == [*range(saved, len(arguments))]
        and not getattr(traced, "num_tensors_saved_with_no_vc_check", 0)
        and not traced.indices_of_inputs_that_requires_grad_with_mutations_in_bw
        and not (traced.num_intermediate_bases or traced.tokens or traced.is_rng_op_functionalized)
    )
    if not is_plain:
        return None
    layouts = (arguments[position].stride() for position in positions)
    strides = (next(layouts) if info.requires_grad else None for info in results)
    outgoing: Any = backward.output_node().args[0]
    pairs = enumerate(zip(outgoing, traced.input_info, strict=True))
    unreached = (n for n, (gradient, info) in pairs if gradient is None and info.requires_grad)
    return Gradients((*strides,), (*unreached,), (*positions,))

"""AOTAutograd turns a captured graph into functional ATen graphs: one for inference, or a forward
and a backward one. It also restores, around them, the aliasing and mutation that it removed."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from torch_mlc.frontend.fx.metadata import is_wrapper
from torch_mlc.frontend.fx_passes.attention_sinks import take_out_sinks
from torch_mlc.frontend.fx_passes.encoder_layers import write_out_encoder_layers
from torch_mlc.frontend.fx_passes.flex_attention import write_out_flex_attention
from torch_mlc.frontend.fx_passes.foreach import unroll_foreach
from torch_mlc.frontend.fx_passes.keep_interpolation import keep_interpolation_whole
from torch_mlc.frontend.fx_passes.keep_sdpa import keep_attention_whole
from torch_mlc.frontend.fx_passes.permutations import gather_by_inverses
from torch_mlc.frontend.fx_passes.seeding import seed_random_ops
from torch_mlc.frontend.fx_passes.stacked_scalars import stack_scalars
from torch_mlc.frontend.training.memory import for_backward, for_forward
from torch_mlc.frontend.training.pack_places import with_parts_returned
from torch_mlc.frontend.training.partition import partition
from torch_mlc.frontend.training.unused_results import (
    gradient_positions,
    likely_absent,
    passing_none,
    without_gradients,
)
from torch_mlc.frontend.workarounds.aliasing import SharedStorage
from torch_mlc.frontend.workarounds.eager_strides import (
    keep_eager_strides,
    update_arguments_directly,
)
from torch_mlc.frontend.workarounds.float_arguments import respell_changing_factors
from torch_mlc.frontend.workarounds.interpolation import (
    take_eagers_shortcuts,
    weigh_both_neighbours,
)
from torch_mlc.frontend.workarounds.merged_arguments import MergedArguments
from torch_mlc.frontend.workarounds.tangents import any_overlaps
from torch_mlc.frontend.workarounds.tracing_gaps import close_tracing_gaps
from torch_mlc.frontend.workarounds.view_writes import (
    refuse_writes_through_unfold,
    replace_idle_expansions,
    separate_repeated_elements,
    undo_expansions_exactly,
)
from torch_mlc.frontend.workarounds.viewed_results import with_versions_shared
from torch_mlc.frontend.workarounds.wrapped_numbers import wrap_numbers
from torch_mlc.jit.aten_graphs import compile_graph
from torch_mlc.jit.backward_pass import Absent, BackwardPass
from torch_mlc.jit.compiled_graph import CompiledGraph
from torch_mlc.jit.functionalized import Functionalized
from torch_mlc.jit.specialization import Builder, Request
from torch_mlc.jit.wrapping import plain_gradients, restores_nothing
from torch_mlc.options import Options
from torch_mlc.plan import Plan
from torch_mlc.runtime.devices import choose_target
from torch_mlc.torch_private.modes import is_any_autocast_enabled
from torch_mlc.torch_private.tracing import (
    PlainTensorMeta,
    TracingContext,
    aot_config,
    aot_module_simplified,
    takes_a_list,
)


def functionalize(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options
) -> Functionalized:
    """Must be called under a `TracingContext`. Raises `OverlapError`."""
    write_out_encoder_layers(module)
    keep_attention_whole(module, partial(_generates_matmuls, options), options.library_calls)
    write_out_flex_attention(module)
    replace_idle_expansions(module)
    keep_eager_strides(module)
    respell_changing_factors(module)
    take_eagers_shortcuts(module)
    keep_interpolation_whole(module)
    close_tracing_gaps(module)
    take_out_sinks(module)
    everything = tuple(range(len(inputs)))
    groups = SharedStorage(inputs, everything).overlapping(inputs)
    try:
        # Only tracing tells what is mutated, and overlaps that are just read do no harm.
        program = _trace(module, inputs, options)
    except (AssertionError, RuntimeError):
        # AOTAutograd refuses to merge some overlaps. Any other error will come again below.
        if not groups:
            raise
    else:
        groups = [group for group in groups if not set(group).isdisjoint(program.mutated)]
        if not groups:
            return program
    merged = MergedArguments(inputs, groups)
    inner = _trace(merged.rewrite(module), merged.for_tracing(inputs), options, merged)
    return Functionalized(
        lambda *arguments: inner.run(*merged.of_call(arguments)),
        inner.forward,
        inner.backwards,
        mutated=everything,
        keeps_arguments=False,
        is_bare=False,
    )


def _generates_matmuls(options: Options, device: torch.device) -> bool:
    target = choose_target(options.target, device)
    return target.is_gpu and (target.has_tuned_matmuls or not options.library_calls)


def _backward_graph(module: fx.GraphModule, options: Options, absent: Absent) -> CompiledGraph:
    own = without_gradients(module, absent) if absent else module
    return compile_graph(own, options, partial(for_backward, own.graph))


def _likely_compile(backward: BackwardPass, graph: fx.Graph) -> tuple[Builder, Request]:
    return backward.without(likely_absent(graph)).likely_compile()


def _trace(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    merged: MergedArguments | None = None,
) -> Functionalized:
    forwards: list[tuple[CompiledGraph, bool, Any, str]] = []
    backwards: list[tuple[BackwardPass, fx.Graph]] = []
    is_subclass = any(map(is_wrapper, inputs))

    def compile_forward(
        graph: fx.GraphModule, traced: Sequence[Any], trains: bool = True
    ) -> Callable[..., Any]:
        wrap_numbers(graph.graph)
        refuse_writes_through_unfold(module, graph.graph)
        undo_expansions_exactly(module, graph)
        separate_repeated_elements(graph)
        update_arguments_directly(graph)
        weigh_both_neighbours(graph)
        unroll_foreach(graph)
        gather_by_inverses(graph.graph)
        stack_scalars(graph)
        seed_random_ops(graph)
        if merged:
            merged.mark(graph.graph)
        metadata: Any = TracingContext.get().fw_metadata
        if metadata.bw_donated_idxs:
            # We write over nothing that autograd still holds, so any call may `retain_graph`.
            metadata.bw_donated_idxs.clear()
        graph, outputs = with_parts_returned(graph)
        is_kept = len(traced) == len(metadata.input_info) == len(inputs) and not is_subclass
        # Dynamo's guards and ours have checked the model's parameters and buffers.
        guarded = tuple(metadata.static_input_indices) if is_kept else ()

        def adjust(plan: Plan) -> Plan:
            plan = replace(plan, guarded=guarded)
            return for_forward(outputs, plan) if trains else plan

        code = graph.graph.python_code("self").src if trains else ""
        compiled = compile_graph(graph, options, adjust)
        places = [size.place for size in compiled.signature.sizes]
        digest = hashlib.sha256(f"{code} {places}".encode()).hexdigest()
        forwards.append((compiled, is_kept, metadata, digest))
        return with_versions_shared(compiled, metadata) if trains else compiled

    def compile_backward(graph: fx.GraphModule, traced: Sequence[Any]) -> Callable[..., Any]:
        unroll_foreach(graph)
        seed_random_ops(graph)
        make = partial(_backward_graph, graph, options)
        backward = BackwardPass(gradient_positions(graph.graph), make)
        backwards[:] = [(backward, graph.graph)]
        # A backward pass may start inside a compiled function, and Dynamo must not trace ours.
        return takes_a_list(torch.compiler.disable(backward.__call__))

    # By default the forward pass's autocast would govern the backward pass, which in eager runs
    # outside it. The gradients of a region in f32 would then be in half precision.
    with aot_config.patch(backward_pass_autocast="off", force_non_lazy_backward_lowering=True):
        run = aot_module_simplified(
            module,
            inputs,
            fw_compiler=compile_forward,  # type: ignore[arg-type]
            bw_compiler=torch.compiler.disable(compile_backward),
            inference_compiler=partial(compile_forward, trains=False),
            partition_fn=partial(partition, options, partial(_generates_matmuls, options)),
            keep_inference_input_mutations=True,
        )
    (forward, keeps_arguments, traced, digest), is_trained = forwards[0], bool(backwards)
    if is_trained and any_overlaps(traced.subclass_tangent_meta):
        with aot_config.patch(guess_tangent_strides_as_outputs=False):
            return _trace(module, inputs, options, merged)
    is_plain, gradients = keeps_arguments and restores_nothing(traced), None
    for backward, graph in backwards:
        forward.following = partial(_likely_compile, backward, graph)
        gradients = plain_gradients(traced, graph) if is_plain else None
    mutated = [i for i, info in enumerate(traced.input_info) if info.mutates_data]
    if mutated and len(traced.input_info) != len(inputs):  # Some were merged, as views of one base.
        mutated = list(range(len(inputs)))
    # AOTAutograd cannot take None in place of a subclass.
    if is_trained and all(
        isinstance(each, PlainTensorMeta) for each in traced.subclass_tangent_meta
    ):
        run = passing_none(run)
    is_inference = (
        is_plain
        and not (torch.is_grad_enabled() and any(info.requires_grad for info in traced.input_info))
        and not any(info.requires_grad for info in traced.output_info)
    )
    return Functionalized(
        run,
        forward,
        [backward for backward, _ in backwards],
        tuple(mutated),
        keeps_arguments,
        is_bare=is_inference and not is_any_autocast_enabled(),
        counted=traced.mutated_graph_handled_indices_seen_by_autograd,
        digest=digest if is_inference or gradients else "",
        gradients=gradients,
    )

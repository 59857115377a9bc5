"""Readies a functional ATen graph for its first compile."""

from collections.abc import Callable
from functools import partial

from torch import fx

from torch_mlc.frontend.fx.matmul_ops import tf32_readers
from torch_mlc.frontend.fx.metadata import graph_device, may_be_aligned, traced_value
from torch_mlc.frontend.fx_passes.constant_masks import drop_constant_masks
from torch_mlc.frontend.fx_passes.progressions import find_progressions
from torch_mlc.frontend.fx_passes.repeated_indices import find_repeated_indices
from torch_mlc.frontend.fx_passes.scaled_matmuls import take_scaled_matmuls
from torch_mlc.frontend.fx_passes.sorted_groups import look_up_sorted_groups
from torch_mlc.frontend.fx_passes.unwrap_hops import prepared
from torch_mlc.jit.compiled_graph import CompiledGraph, Signature
from torch_mlc.jit.shapes.traced_sizes import traced_sizes
from torch_mlc.jit.variant_builder import VariantBuilder
from torch_mlc.options import Options
from torch_mlc.plan import Plan
from torch_mlc.runtime.devices import choose_target


def compile_graph(
    module: fx.GraphModule, options: Options, adjust: Callable[[Plan], Plan] = lambda plan: plan
) -> CompiledGraph:
    module = prepared(module, partial(compile_graph, options=options))
    drop_constant_masks(module.graph)
    find_repeated_indices(module.graph)
    find_progressions(module)
    device = graph_device(module.graph)
    target = choose_target(options.target, device)
    if target.has_wgmma or not options.library_calls:
        take_scaled_matmuls(module.graph)
    if target.is_gpu:
        look_up_sorted_groups(module.graph)
    traced = map(traced_value, module.graph.find_nodes(op="placeholder"))
    is_buffer = [may_be_aligned(each) and each.device == device for each in traced]
    flag_readers = tf32_readers(module.graph) if target.is_gpu else []
    signature = Signature(device, is_buffer, flag_readers, traced_sizes(module.graph))
    builder = VariantBuilder(module, device, signature.sizes, options, adjust)
    return CompiledGraph(signature, builder)

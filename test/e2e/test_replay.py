"""A call that replays CUDA graphs must mean what the first call meant."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from replays import (
    HAS_POOLS,
    MARKS,
    about_pools,
    close,
    inference,  # noqa: F401
    memory,
    replayed,
    stack,
    warmed,
)
from tools.accuracy import compare_runs
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_mlc
from torch_mlc.runtime.cuda.graph import CopyNode

pytestmark = MARKS


@pytest.mark.parametrize("rows", [8, 8192], ids=["copied", "outside"])
@pytest.mark.parametrize("norm_first", [True, False], ids=["kernel_ends", "library_ends"])
@pytest.mark.parametrize("direct", [True, False])
def test_results_survive_later_calls(launches, rows, norm_first, direct):
    model, inputs = stack(norm_first=norm_first), [torch.randn(rows, 64) for _ in range(12)]
    compiled = (
        torch_mlc.compile(model, inputs[:1]) if direct else torch.compile(model, backend="mlc")
    )
    results = [compiled(x) for x in inputs]
    assert replayed(launches, 8)
    for x, result in zip(inputs, results, strict=True):
        close(result, model(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["library", "generated"])
@pytest.mark.parametrize("direct", [True, False])
def test_sizes_that_recur_get_graphs_of_their_own(launches, dtype, direct):
    model, shapes = stack().to(dtype), [{0: torch.export.Dim.AUTO}]
    compiled = (
        torch_mlc.compile(model, (torch.randn(4, 64, dtype=dtype),), dynamic_shapes=shapes)
        if direct
        else torch.compile(model, backend="mlc", dynamic=True)
    )
    for rows in range(100, 120):
        compiled(torch.randn(rows, 64, dtype=dtype))
    assert not launches
    inputs = [torch.randn(rows, 64, dtype=dtype) for rows in (5, 300, 7000) * 8]
    first = [compiled(x) for x in inputs]
    assert replayed(launches, 9)
    for x, result in zip(inputs, first, strict=True):
        assert compare_runs(lambda _, result=result: result, model, (x,), {}) is None


def test_a_number_that_changes_reaches_a_replay(launches):
    model, x = stack(), torch.randn(8, 64)
    compiled = torch.compile(lambda x, scale: model(x * scale), backend="mlc")
    for scale in (1.5, 2.5, *[3.5] * 6, 4.5, -1.0, 3.5):
        close(compiled(x, scale), model(x * scale))
    assert replayed(launches)


def test_a_widely_read_input_is_copied_and_still_returned_as_a_view(launches, monkeypatch):
    def function(x, shift):
        for _ in range(10):
            x = (x + shift).softmax(0).log_softmax(1).T
        return x, shift[1:]

    copies, point_at = [], CopyNode.point_at
    monkeypatch.setattr(CopyNode, "point_at", lambda *a: (copies.append(a), point_at(*a)))
    inputs = [(torch.randn(512, 512), torch.randn(512)) for _ in range(12)]
    compiled = torch.compile(function, backend="mlc")
    for given, (result, view) in [(given, compiled(*given)) for given in inputs]:
        close(result, function(*given)[0])
        assert view.data_ptr() == given[1][1:].data_ptr()
    assert replayed(launches, 6) and replayed(copies, 6)


@pytest.mark.parametrize("moves", [True, False], ids=["moving", "fixed"])
def test_a_replay_notices_an_input_that_overlaps_a_written_one(launches, moves):
    def function(state, x):
        state.add_(1)
        return model(x)

    model, memory, inputs = stack(), torch.zeros(16, 64), torch.randn(10, 8, 64)
    compiled = torch.compile(function, backend="mlc")
    for number in range(10):
        compiled(memory[:8], inputs[number * moves])
    assert replayed(launches, 5)
    with pytest.warns(UserWarning, match="overlaps the others differently"):
        close(compiled(memory[:8], memory[7:15]), model(memory[7:15]))
    close(compiled(memory[:8], memory[8:]), model(memory[8:]))
    assert memory[:8].eq(12).all()


def test_an_input_that_stayed_put_may_move(launches):
    model, x = stack(norm_first=False), torch.randn(8, 64)
    compiled = torch_mlc.compile(model, (x,))
    for given in [x] * 4 + [x + n for n in range(6)] + [x]:
        close(compiled(given.normal_()), model(given))
    assert replayed(launches)


@about_pools
def test_a_call_without_graphs_borrows_their_arena():
    model, x = stack(), torch.randn(1 << 16, 64)
    compiled = warmed(model, x)
    model[1].weight.data = torch.randn(64, 64) / 8
    before, _ = memory()
    torch.cuda.reset_peak_memory_stats()
    result = compiled(x)
    assert torch.cuda.max_memory_allocated() - before < 2 * result.nbytes
    close(result, model(x))


def test_updated_and_moved_weights_are_seen(launches):
    model, x = stack(), torch.randn(8, 64)
    compiled = warmed(model, x)
    for _ in range(4):
        model[1].weight.mul_(2)
        close(compiled(x), model(x))
        model[4].weight.data = torch.randn(64, 64)
        for _ in range(2):
            close(compiled(x), model(x))
        launches.clear()
        close(compiled(x), model(x))
        assert len(launches) == (1 if HAS_POOLS else 0)


def three_steps(x):
    return (x.cumsum(0).softmax(1).cumsum(0) + x).softmax(1)


def test_a_loaded_model_sees_other_strides_of_a_parameter(launches, tmp_path):
    x = nn.Parameter(torch.randn(64, 64))
    torch_mlc.compile(three_steps, (x,)).save(tmp_path / "model.mlc")
    loaded = torch_mlc.load(tmp_path / "model.mlc")
    for given in (*[x] * 4, nn.Parameter(x.T)):
        torch.testing.assert_close(loaded(given), three_steps(given))
    assert replayed(launches)


def test_a_buffer_that_is_transposed_in_place_is_seen(launches):
    class Model(nn.Module):
        def forward(self, x):
            return three_steps(self.table + x)

    model, x = Model(), torch.randn(64)
    model.register_buffer("table", torch.randn(64, 64))
    for compiled in (torch.compile(model, backend="mlc"), torch_mlc.compile(model, (x,))):
        for call in range(6):
            if call == 4:
                model.table.t_()
            torch.testing.assert_close(compiled(x), model(x))
    assert replayed(launches)


def test_one_compiled_layer_serves_many(launches):
    layers, x = [stack() for _ in range(5)], torch.randn(8, 64)
    apply = torch.compile(lambda layer, x: layer(x), backend="mlc")
    for _ in range(5):
        launches.clear()
        for layer in layers:
            close(apply(layer, x), layer(x))
    assert len(launches) == (len(layers) if HAS_POOLS else 0)


@pytest.mark.parametrize("moves", [False, True])
def test_writes_reach_the_callers_tensors(launches, moves):
    def step(cache, count, position, x, weight):
        cache.index_copy_(0, position, (x @ weight).tanh())
        count.add_(1)
        return (cache @ weight).softmax(-1) * count

    weight, ours = torch.randn(16, 16), [torch.zeros(12, 16), torch.zeros(1)]
    theirs, compiled, old = [t.clone() for t in ours], torch.compile(step, backend="mlc"), []
    for number in range(12):
        rest = torch.tensor([number]), torch.randn(1, 16), weight
        old += [*ours, *rest]
        ours = [t.clone() for t in ours] if moves else ours
        close(compiled(*ours, *rest), step(*theirs, *rest))
        close(ours, theirs)
    assert replayed(launches)


def test_what_cannot_be_captured_runs_between_graphs(launches):
    first, second = stack(), stack()

    def model(x):
        h = first(x)
        # Unlike `rand_like`, this is not generated, so it draws eager's numbers.
        noise = torch.empty_like(h).geometric_(0.5)
        return second(h + noise + torch.linalg.inv(h + 9 * torch.eye(64))), first[1].weight.t()

    x = torch.randn(64, 64)
    compiled = warmed(model, x)
    launches.clear()
    for seed in range(3):
        torch.manual_seed(seed)
        got = compiled(x)
        torch.manual_seed(seed)
        close(got, model(x))
    assert replayed(launches, 6)
    assert "runs between CUDA graphs" in str(torch_mlc.explain(model, (x,)))


@pytest.mark.parametrize(
    "call",
    [
        lambda h: h.cummax(1).values,
        lambda h: h.median(1).values[:, None] + h,
        lambda h: h.logcumsumexp(1),
        lambda h: torch.cdist(h, h[:20] + 1, p=1.5).repeat(1, 4)[:, :64],
        lambda h: h.renorm(2, 0, 1.0),
    ],
    ids=["cummax", "median", "logcumsumexp", "cdist", "renorm"],
)
def test_any_call_that_only_queues_work_is_part_of_the_graph(launches, call):
    model = stack() + stack()
    model[8].register_forward_hook(lambda module, given, result: call(result))
    compiled = warmed(model, torch.randn(64, 64))
    for _ in range(4):
        launches.clear()
        assert compare_runs(compiled, model, (torch.randn(64, 64),), {}) is None
    assert len(launches) == HAS_POOLS


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("width", [7, 512])
def test_a_recurrent_layer_is_not_run_from_the_host(launches, width):
    layer = nn.LSTM(width, width, 2, batch_first=True).eval()
    layer.flatten_parameters()
    compiled, inputs = torch.compile(layer, backend="mlc"), torch.randn(8, 16, 40, width)
    for x in inputs[:-1]:
        close(compiled(x), layer(x))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = compiled(inputs[-1])
    close(result, layer(inputs[-1]))
    assert replayed(launches)
    assert not HAS_POOLS or "aten::lstm" not in {event.name for event in profile.events()}


def test_a_call_that_waits_for_the_gpu_is_found_out(launches):
    first, second = stack(), stack()

    def model(x):
        h = first(x)
        return second(h + torch.histc(h, 64) / 64)  # It reads the range of `h` on the host.

    compiled = warmed(model, torch.randn(64, 64))
    for _ in range(4):
        launches.clear()
        close(compiled(x := torch.randn(64, 64)), model(x))
    assert len(launches) == 2 * HAS_POOLS
    assert not HAS_POOLS or "waits for the GPU" in str(torch_mlc.explain(model, (x,)))


@about_pools
def test_a_copy_from_the_host_is_found_in_a_graph():
    from torch_mlc.runtime.cuda.capture import MemoryPool, recorder_for

    x, pinned = torch.zeros(2, 64), torch.ones(64, device="cpu").pin_memory()
    with recorder_for(x.device, 0).capture(MemoryPool(x.device.index)) as graph:
        x[0].copy_(x[1])
        x.add_(1)
        assert graph.first_node_on_host() is None
        x[0].copy_(pinned, non_blocking=True)
        assert graph.first_node_on_host() == 2


def test_arithmetic_on_constants_of_the_host_costs_nothing():
    def scaled(x):
        return x / torch.sqrt(torch.tensor(64.0, device="cpu") * 3).to(x.dtype)

    x = torch.randn(8, 64, dtype=torch.bfloat16)
    torch.testing.assert_close(torch.compile(scaled, backend="mlc")(x), scaled(x))
    assert not torch_mlc.explain(scaled, (x,)).library_calls


def test_threads_and_side_streams(launches):
    model, start = stack(), threading.Barrier(4)
    compiled = torch_mlc.compile(model, (torch.randn(8, 64),))

    def work(number):
        stream = torch.cuda.Stream() if number % 2 else torch.cuda.default_stream()
        start.wait()
        with torch.no_grad(), torch.cuda.stream(stream):
            for _ in range(50):
                x = torch.randn(8, 64, device="cuda")
                close(compiled(x), model(x))
                torch.cuda.synchronize()

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert len(set(launches)) == (3 if HAS_POOLS else 0)


def test_inside_the_users_capture():
    model, x, graph = stack(), torch.randn(8, 64), torch.cuda.CUDAGraph()
    compiled = warmed(model, x)
    with torch.cuda.graph(graph):
        result = compiled(x)
    del compiled
    gc.collect()
    for _ in range(2):
        x.normal_()
        graph.replay()
        close(result, model(x))


@pytest.mark.parametrize("direct", [True, False])
def test_constants_last_as_long_as_the_users_graph(direct):
    def model(x):
        return x * torch.tensor([*range(64)], dtype=x.dtype, device=x.device)

    x, graph = torch.randn(8, 64), torch.cuda.CUDAGraph()
    compiled = torch_mlc.compile(model, (x,)) if direct else torch.compile(model, backend="mlc")
    compiled(x)
    with torch.cuda.graph(graph):
        result = compiled(x)
    del compiled
    torch.compiler.reset()
    gc.collect()
    bystanders = [torch.zeros(64) for _ in range(4096)]
    graph.replay()
    close(result, model(x))
    del bystanders


@pytest.mark.parametrize("cause", ["collected", "evicted"])
def test_a_graph_of_ours_may_die_in_the_users_capture(launches, cause):
    model, x, graph = stack(), torch.randn(2, 64), torch.cuda.CUDAGraph()
    models = [torch_mlc.compile(model, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])]
    for rows in range(3, 67):  # As many sizes as a plan keeps graphs for.
        given = torch.randn(rows, 64)
        for _ in range(2):
            models[0](given)
    assert len(launches) == (64 if HAS_POOLS else 0)
    with torch.cuda.graph(graph):
        result = models[0](x) if cause == "evicted" else model(x)
        if cause == "collected":
            models.clear()
            gc.collect()
    graph.replay()
    close(result, model(x))


def test_a_model_may_be_dropped_while_it_runs():
    """It has no kernel of ours, whose unloading would wait for the GPU."""
    weight, x = torch.randn(1024, 1024) / 32, torch.randn(16, 1024)
    compiled = warmed(lambda x, w: (x @ w).cummax(0).values @ w, x, weight)
    expected = [compiled(x, weight) for _ in range(3)][-1]
    torch.cuda._sleep(500_000_000)
    result = compiled(x, weight)
    del compiled
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.equal(result, expected)


class DriverMemory:
    """As CuPy or RMM would hand it over."""

    def __init__(self, shape, allocate):
        failed, self.address = allocate(4 * shape.numel())
        assert not failed
        place = {"data": (int(self.address), False), "shape": shape}
        self.__cuda_array_interface__ = place | {"typestr": "<f4", "version": 2}


def test_inputs_may_come_from_any_allocator(launches):
    from cuda.bindings import driver

    model, x = stack(norm_first=False), torch.randn(8, 64)
    compiled = warmed(model, x)
    allocators = driver.cuMemAlloc, lambda size: driver.cuMemAllocAsync(size, 0)
    foreign = [DriverMemory(x.shape, allocate) for allocate in allocators]
    inputs = [x, *(torch.as_tensor(memory).normal_() for memory in foreign)] * 3
    launches.clear()
    results = [compiled(given) for given in inputs]
    assert replayed(launches, len(inputs))
    close(results, [model(given) for given in inputs])
    for each in foreign:
        driver.cuMemFree(each.address)


def test_dropped_library_workspaces_do_no_harm():
    weight, x = torch.randn(65536, 16, dtype=torch.float16), torch.randn(16, 65536).half()

    def model(x, weight):
        return ((x * 0.01) @ weight).tanh()

    compiled = warmed(model, x, weight)
    for _ in range(3):
        expected = compiled(x, weight)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(8 << 20) for _ in range(8)]
    assert torch.equal(compiled(x, weight), expected)
    assert not any(tensor.any() for tensor in bystanders)


def test_a_change_of_precision_is_followed(monkeypatch):
    x, weight = torch.randn(4, 64, 16, 16), torch.randn(64, 64, 3, 3)
    compiled = torch_mlc.compile(lambda x, weight: F.conv2d(x, weight).relu(), (x, weight))
    exact = F.conv2d(x.double(), weight.double()).relu()
    for allowed in (True, False):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        for _ in range(3):
            error = (compiled(x, weight) - exact).abs().max()
            assert (error > 5e-3) == allowed


def test_a_change_of_attention_backend_is_followed(launches, untuned_gpu):
    def model(q):
        return F.scaled_dot_product_attention(q, q, q) * 2

    q, results = torch.randn(2, 4, 128, 64, dtype=torch.float16), []
    compiled = torch_mlc.compile(model, (q,))
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH):
        with sdpa_kernel(backend):
            results.append(model(q))
            for _ in range(3):
                assert torch.equal(compiled(q), results[-1])
    assert replayed(launches)
    assert not torch.equal(*results)

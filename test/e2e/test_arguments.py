"""What a compiled function may be given, and what it gives back."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_mlc
from torch_mlc.runtime.tensors import TensorLayout

pytestmark = pytest.mark.usually_on("cpu")

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool]
DTYPES += [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]

Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture(params=["dynamo", "export"])
def compile_for(request, target):
    """Each of the two ways in."""
    if request.param == "export":
        return target.export
    return lambda function, *args, **kwargs: target.compile(function)


def test_keyword_and_nested_arguments_and_results(target, compile_for):
    def function(x, more, *, settings, scale=2):
        total = x * scale + more[0] - more[1]["shift"]
        return {"pair": Pair(total, [total.sum(), None]), "name": settings["name"], "count": 3}

    x, y, z = (target.randn(4, 6) for _ in range(3))
    args, kwargs = (x, [y, {"shift": z}]), {"settings": {"name": "a"}, "scale": 5}
    target.check(function, *args, compiled=compile_for(function, *args, **kwargs), **kwargs)


@pytest.mark.usually_on("cpu", "sim")
def test_every_cast(target):
    def function(tensors):
        return [[x.to(dtype) for dtype in DTYPES] for x in tensors]

    values = target.tensor([0, 1, 2.75, 0.25, 100.5, 127, 33.3, 64, 7])
    target.check(function, [values.to(dtype) for dtype in DTYPES], generated=True)


def test_type_promotion(target):
    def function(tensors, scalars):
        mixed = [[x * y for y in (*tensors, *scalars)] for x in tensors]
        return mixed, [(x + 2, x + 2.5, x + True, x / 2) for x in tensors]

    dtypes = torch.float16, torch.bfloat16, torch.int32, torch.int8, torch.uint8, torch.bool
    tensors = [target.randint(0, 9, 5, dtype=dtype) for dtype in dtypes]
    scalars = [target.tensor(3, dtype) for dtype in (torch.float64, torch.int64)]
    target.check(function, tensors, scalars, generated=True)


def test_dtypes_that_kernels_cannot_hold(target):
    def function(x):
        return (x.to(torch.float8_e5m2).float() + 1).view(torch.int32) & 0x7FFF0000

    target.check(function, target.randn(4, 6))


@pytest.mark.usually_on("sim")
def test_one_function_meets_many_layouts(target, compile_for):
    def function(x, gain):
        return x * gain, (x + 1).sum(1), F.pad(x, (0, 1)), torch.cat([x, x], 1), x.double()

    gain = target.randn(3, 1, 1)
    layouts = [
        target.randn(2, 3, 4, 8),
        target.randn(2, 3, 4, 8).to(memory_format=torch.channels_last),
        target.randn(8, 4, 3, 2).permute(3, 2, 1, 0),
        target.randn(4, 3, 5, 17)[::2, :, 1:, 1::2],
        target.randn(1, 3, 1, 8).expand(2, 3, 4, 8),
        target.randn(2, 3, 11).unfold(2, 8, 1),
    ]
    compiled = compile_for(function, layouts[0], gain)
    for x in layouts:
        target.check(function, x, gain, compiled=compiled)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.usually_on("sim")
def test_misaligned_arguments_after_aligned_ones(target, compile_for, dtype):
    def function(x, y):
        return (x * y).sum(1), x - y, x[2:, 1:]

    pool = target.randn(4 * 128 + 8, dtype=dtype) + 3
    views = [pool[start:][: 4 * 128].view(4, 128) for start in (0, 8, 1, 2)]
    compiled = compile_for(function, views[0], views[1])
    for first, second in ((0, 1), (2, 1), (1, 3), (1, 0)):
        target.check(function, views[first], views[second], compiled=compiled)


def test_a_weight_at_an_odd_address_is_read_where_it_lies(host, monkeypatch):
    """As the tensors of a safetensors file can be, once it is mapped."""

    def function(ids, table, x):
        table.index_add_(0, ids, x)
        return table[ids] * 2, table.sum(0), table.T.flip(0) + 1, x @ table.T

    memory = torch.zeros(4 * 70 * 48 + 32, dtype=torch.uint8)
    start = -memory.data_ptr() % 16 + 13
    table = torch.frombuffer(memory.numpy()[start:], dtype=torch.float32, count=70 * 48)
    table, ids, x = table.view(70, 48).normal_(), torch.tensor([3, 69, 3]), torch.randn(3, 48)
    twin, compiled = table.clone(), host.compile(function)
    monkeypatch.setattr(TensorLayout, "empty", lambda *_: pytest.fail("an argument was copied"))
    torch.testing.assert_close((compiled(ids, table, x), table), (function(ids, twin, x), twin))


def test_results_alias_what_eager_aliases(target, compile_for):
    def function(x):
        y = x + 1
        return x, x.t()[1:], x.clone(), x * 1, y, y, y[1], y.clone(), x + 1

    def overlaps(x, results):
        storages = [tensor.untyped_storage().data_ptr() for tensor in (x, *results)]
        return [storages.index(storage) for storage in storages]

    x = target.randn(4, 6)
    compiled = compile_for(function, x)
    target.check(function, x, compiled=compiled)
    assert overlaps(x, compiled(x)) == overlaps(x, function(x))


def test_results_outlive_later_calls(target, compile_for):
    def function(x, w):
        return (x @ w).relu() * 2, torch.ones(3, device=x.device)

    w, inputs = target.randint(-3, 4, 8, 8).float(), target.randint(-3, 4, 5, 2, 8).float()
    compiled = compile_for(function, inputs[0], w)
    compiled(inputs[0], w)[1].zero_()
    results = [compiled(x, w) for x in inputs]
    torch.testing.assert_close(results, [function(x, w) for x in inputs], rtol=0, atol=0)


def test_python_numbers_are_those_of_each_call(target):
    def function(x, limit, shift):
        return x.clamp(-limit, limit) / limit + shift, F.leaky_relu(x, limit)

    x = target.randn(30) * 3
    for compiled in (target.compile(function, dynamic=None), target.export(function, x, 1.5, 1)):
        for limit, shift in ((1.5, 1), (0.25, 4), (2.5, -3), (1.5, 1)):
            target.check(function, x, limit, shift, compiled=compiled)


def test_changing_numbers_need_no_library_call_and_no_new_kernel(target):
    def function(x, scale, step):
        return (x * scale + step).clamp(min=step * -2 + 1), x > step

    x, compiled = target.randn(300) * 9, target.compile(function, dynamic=None, generated=True)
    for call, (scale, step) in enumerate(
        [(0.5, 2), (1.25, 3), *((n / 3, n) for n in range(4, 10))]
    ):
        target.check(function, x, scale, step, compiled=compiled)
        if call == 1:
            counters = torch_mlc.counters()
    assert torch_mlc.counters() == counters


def test_a_scalar_tensor_may_stay_on_the_host(target):
    def function(x, scalar):
        return x * scalar + torch.tensor(0.5), x + torch.tensor([1.0, 2.0, 4.0], device=x.device)

    target.check(function, target.randn(5, 3), torch.tensor(3.0))


def test_updates_to_weights_are_seen(target, compile_for):
    model = target.module(nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.LayerNorm(8)))
    x = target.randn(9, 6)
    compiled = compile_for(model, x)
    target.check(model, x, compiled=compiled)
    graphs = torch_mlc.counters()["graphs_compiled"]
    with torch.no_grad():
        model[0].weight.mul_(-2)
        model[1].running_mean.add_(1)
    target.check(model, x, compiled=compiled)
    model[2].weight.data = target.randn(8)
    target.check(model, x, compiled=compiled)
    model[2].bias = nn.Parameter(target.randn(8))
    target.check(model, x, compiled=compiled)
    assert torch_mlc.counters()["graphs_compiled"] == graphs
    model[0] = target.module(nn.Linear(6, 8, bias=False))
    target.check(model, x, compiled=compiled)


def test_training_mode_updates_running_statistics(target, compile_for):
    model = target.module(nn.Sequential(nn.BatchNorm2d(3), nn.ReLU()))
    x = target.randn(4, 3, 5, 5) + 2
    compiled = compile_for(model, x)
    for training in (False, True, True, False):
        target.check(model.train(training), x, compiled=compiled)


def test_graph_breaks(target):
    def function(x):
        y = x.sin() * 2
        torch._dynamo.graph_break()
        return y.exp() if y.sum() > 0 else y.abs().sqrt()

    compiled = target.compile(function, fullgraph=False)
    before = torch_mlc.counters()
    for sign in (1, -1):
        target.check(function, target.randn(40).abs().clamp(max=3) * sign, compiled=compiled)
    after = torch_mlc.counters()
    assert sum(after[n] - before[n] for n in ("graphs_compiled", "cache_hits") if n in after) >= 4


@pytest.mark.parametrize("dynamic", [None, True])
def test_sizes_change_between_calls(target, dynamic):
    def function(x, w):
        rows = x.shape[0] * x.shape[1]
        flat = x.reshape(rows, -1) / x.shape[-1] ** 0.5
        positions = torch.arange(rows, device=x.device)[:, None]
        return (flat + positions).softmax(0)[1:], torch.cat([flat @ w, flat], 1), rows

    compiled = target.compile(function, dynamic=dynamic)
    for shape in ((2, 3, 8), (4, 3, 8), (3, 5, 6), (1, 2, 6), (2, 3, 8)):
        target.check(function, target.randn(*shape), target.randn(shape[-1], 4), compiled=compiled)


def test_sizes_that_depend_on_the_data(target):
    def function(x):
        return (x[x > 0] * 2).sum() + x, x.nonzero() + 1, x * x.argmax().item()

    settings = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}
    with torch._dynamo.config.patch(settings):
        compiled = target.compile(function)
        for _ in range(2):
            target.check(function, target.randint(-3, 4, 5, 7).float(), compiled=compiled)


def test_autocast(target, compile_for):
    model = target.module(nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8)))
    x = target.randn(20, 16)
    compiled = compile_for(model, x)
    with torch.autocast(target.device.type, torch.bfloat16):
        target.check(model, x, compiled=compiled)
    target.check(model, x, compiled=compiled)


def test_inference_mode(target, compile_for):
    def function(x):
        return x.mul_(2).softmax(-1)

    with torch.inference_mode():
        x = target.randn(3, 9)
        target.check(function, x, compiled=compile_for(function, x))

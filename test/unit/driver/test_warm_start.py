"""A second process that runs the same model compiles nothing."""

import contextlib
import copy
import json
import textwrap
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from graphs import run_script

import torch_mlc
from torch_mlc.jit import aot
from torch_mlc.saved import container

PROGRAM = """
    import json, runpy, torch, torch_mlc

    model = runpy.run_path(os.environ["MODEL"])["model"]
    torch.manual_seed(int(os.environ["PYTHONHASHSEED"]))
    x, weight = torch.randn(4, 16), torch.randn(16, 16, requires_grad=True)
    results = [torch.compile(model, backend="mlc")(x, weight), model(x, weight)]
    gradients = [torch.autograd.grad(y.sum(), weight) for y in results]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*gradients)
    print(json.dumps(torch_mlc.counters()))
"""


def test_forward_and_backward_graphs_are_found_again(tmp_path):
    model = tmp_path / "model.py"
    model.write_text("def model(x, weight):\n    return (x.softmax(-1) @ weight).tanh() * 3\n")
    cold, warm = (
        json.loads(run_script(tmp_path, PROGRAM, {"MODEL": str(model), "PYTHONHASHSEED": seed}))
        for seed in ("1", "2")
    )
    assert cold["graphs_compiled"] == 2 and cold["kernels_compiled"] >= 3
    assert warm == {"graphs_compiled": 0, "kernels_compiled": 0, "cache_hits": 2}


def test_inference_loads_neither_the_importer_nor_a_worker(tmp_path):
    program = """
        import torch

        model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 4), torch.nn.GELU())
        with torch.no_grad():
            x = torch.randn(3, 8)
            torch.testing.assert_close(torch.compile(model, backend="mlc")(x), model(x))
        print("torch_mlc.frontend.decompositions" in sys.modules, bool(POOL.workers))
    """
    script = tmp_path / "model.py"
    script.write_text(textwrap.dedent(program))
    run = f"exec(compile(open({str(script)!r}).read(), {str(script)!r}, 'exec'))"
    found = [run_script(tmp_path, run, {"PYTHONHASHSEED": seed}) for seed in "12"]
    assert found == ["True True", "False False"]


@pytest.fixture
def is_traced(monkeypatch):
    """Calls a function as a new process would, checks it, and tells whether AOTAutograd ran."""
    traces, functionalize = [], aot.functionalize
    monkeypatch.setattr(aot, "functionalize", lambda *a: (traces.append(1), functionalize(*a))[1])

    def call(function, *arguments, is_new=True, **options):
        if is_new:
            torch.compiler.reset()
        traces.clear()
        copies = copy.deepcopy(arguments)
        found = torch.compile(function, backend="mlc", options=options or None)(*arguments)
        torch.testing.assert_close((found, arguments), (function(*copies), copies))
        return bool(traces)

    return call


def step(state, x):
    state.add_(x.sum(0) * torch.tensor([1.0, -2.0, 3.5, 0.0]))
    return F.layer_norm(x + state, (4,)) + (torch.arange(4) / 3).float()


def test_writes_and_constants_are_restored(is_traced):
    state, x = torch.zeros(4), torch.randn(3, 4)
    assert is_traced(step, state, x) and not is_traced(step, state, x)
    assert state._version == 2


def test_a_call_of_another_kind_is_traced_late(is_traced):
    state, x = torch.zeros(4), torch.randn(13)
    assert is_traced(step, state, x[:12].view(3, 4))
    assert not is_traced(step, state, x[:12].view(3, 4))
    assert is_traced(step, state, x[1:].view(3, 4), is_new=False)


def test_arguments_that_overlap_do_not_get_the_entry(is_traced):
    x = torch.randn(3, 4)
    assert is_traced(step, x[0].clone(), x) and is_traced(step, x[0], x)


@contextlib.contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextlib.contextmanager
def another_kernel():
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("layer_norm", lambda x, *_: x * 2, "CompositeImplicitAutograd")
        yield


@pytest.mark.parametrize(
    "change",
    [
        in_float64,
        another_kernel,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: mock.patch("torch.layer_norm", lambda x, *_: x * 3),
        lambda: torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    ],
    ids=["dtype", "kernel", "inference", "autocast", "function", "flag"],
)
def test_what_the_graph_does_not_show_is_in_the_key(is_traced, change):
    state, x = torch.zeros(4), torch.randn(3, 4)
    assert is_traced(step, state, x)
    with change():
        assert is_traced(step, state, x)
    assert not is_traced(step, state, x)


def test_so_are_constants_and_options(is_traced):
    def scaled(x):
        return x * torch.tensor(factors) + number

    x = torch.ones(3)
    for factors, number in (([1, 2, 7], 0), ([1, 2, 8], 0), ([1, 2, 8], 0.0), ([1, 2, 8], -0.0)):  # noqa: B007
        assert is_traced(scaled, x)
    assert is_traced(scaled, x, target="sim") and not is_traced(scaled, x)


def test_python_that_dynamo_has_not_seen_is_always_traced(is_traced):
    @torch.compiler.allow_in_graph
    def hidden(x):
        return x * factor

    for factor in (2, 3):  # noqa: B007
        assert is_traced(lambda x: hidden(x) + 1, torch.ones(3))


def test_a_model_from_the_cache_shows_its_ir_and_can_be_saved(tmp_path):
    arguments = torch.zeros(4), torch.randn(3, 4)
    cold, warm = (torch_mlc.compile(step, arguments, target="sm_90") for _ in range(2))
    assert [each._program_for(arguments, {})[0].is_cached for each in (cold, warm)] == [False, True]
    assert warm.ir("tiled") == cold.ir("tiled")
    for name, compiled in (("cold", cold), ("warm", warm)):
        compiled.save(tmp_path / name)
    (first, ones), (second, others) = (container.read(tmp_path / name) for name in ("cold", "warm"))
    assert first == second
    torch.testing.assert_close(ones, others, rtol=0, atol=0)


def halves(x):
    """Tracing guards on whether the length is even, which Dynamo does not see."""
    return torch.stack([part.sum(0) for part in x.softmax(-1).tensor_split(2)]) + x.flatten()[1]


def rows(count, width=8):
    x = torch.randn(count, width)
    torch._dynamo.maybe_mark_dynamic(x, 0)
    return x


def test_symbolic_sizes_keep_the_guards_that_tracing_added(is_traced):
    assert is_traced(halves, rows(6))
    assert not is_traced(halves, rows(10)) and not is_traced(halves, rows(20), is_new=False)
    assert is_traced(halves, rows(7), is_new=False)


def test_sizes_that_the_stored_variant_does_not_serve_are_traced_late(is_traced):
    def widths(width):
        x = torch.randn(3, width)
        torch._dynamo.mark_dynamic(x, 1)
        return x

    def function(x):
        return x.exp().sum(1)

    assert is_traced(function, widths(64)) and not is_traced(function, widths(128))
    assert is_traced(function, widths(67), is_new=False)
    assert not is_traced(function, widths(69), is_new=False)

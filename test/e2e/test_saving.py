"""A saved model runs by itself, and a file that cannot run says why."""

import copy
import json
import os
import random
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from transformers import GPT2Config, GPT2LMHeadModel

import torch_mlc
from torch_mlc import CompileError, LoadError
from torch_mlc.plan import Launch
from torch_mlc.runtime.cuda import cards
from torch_mlc.saved import container, machines
from torch_mlc.saved.plan_format import read_plan
from torch_mlc.targets.cards import Card

Pair = namedtuple("Pair", "first second")


@pytest.fixture
def real(target):
    if target.name == "sim":
        pytest.skip("a model for the simulator cannot be saved")
    return target


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mlc"


def reloaded(path, model, *args, **options):
    torch_mlc.compile(model, args, **options).save(path)
    return torch_mlc.load(path)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 16), nn.Linear(16, 11, bias=False)
        self.head.weight = self.embed.weight
        self.mix = nn.Parameter(torch.randn(16, 16).t())
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens, *, scale=1.0):
        self.calls.add_(1)
        hidden = F.layer_norm(self.embed(tokens) @ self.mix, (16,)).sin() * scale
        return self.head(hidden).masked_fill(tokens[:, None] == 0, -torch.inf), self.calls + 0


@pytest.fixture(scope="module")
def small_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "small.mlc"
    torch_mlc.compile(nn.Sequential(nn.Linear(4, 3), nn.Tanh()), (torch.ones(2, 4),)).save(path)
    return path


def test_weights_ties_strides_and_buffers(real, path):
    model, tokens = real.module(Block()), real.randint(0, 11, 7)
    compiled = torch_mlc.compile(model, (tokens,), {"scale": 0.5})
    with torch.no_grad():
        model.mix.mul_(2)
    compiled.save(path)
    loaded = torch_mlc.load(path)
    for _ in range(8):
        tokens = real.randint(0, 11, 14)[::2]
        torch.testing.assert_close(loaded(tokens, scale=0.5), model(tokens, scale=0.5))
    stored = safetensors.torch.load_file(path)
    assert torch.equal(stored["mix"], model.mix.cpu()) and "head.weight" not in stored
    assert str(Path(__file__).parent).encode() not in path.read_bytes()


def test_containers_constants_and_writes(real, path):
    def function(pair, named, out):
        out.copy_(pair[0].bfloat16() * named["x"].half().float())
        return {"pair": Pair(pair[1].sort()[0], [None, 1.5, "text"]), 3: out.T + table}

    def call():
        return (real.randn(3, 3), real.randn(5)), {"x": real.randn(3), "n": 2}, real.randn(3, 3)

    table = real.tensor([1.0, 2.0, 3.0])
    loaded, (pair, named, out) = reloaded(path, function, *call()), call()
    theirs = out.clone()
    ours, eager = loaded(pair, out=out, named=named), function(pair, named, theirs)
    assert ours["pair"].second == [None, 1.5, "text"]
    torch.testing.assert_close(
        (ours["pair"].first, ours[3], out), (eager["pair"][0], eager[3], theirs)
    )
    with pytest.raises(ValueError, match=r"'out' is written to, and overlaps 'pair'\[0\]"):
        loaded((out, pair[1]), named, out)
    with pytest.raises(ValueError, match=r"'named'\['n'\]: the model was saved for 2"):
        loaded(pair, named | {"n": 3}, out)
    with pytest.raises(TypeError, match="expected exactly 'pair', 'named', 'out'"):
        loaded(pair, named)


def test_the_fields_of_torchs_own_results(path):
    x = torch.tensor([[1.0, 4.0], [3.0, 2.0]])
    largest = reloaded(path, lambda x: x.max(0), x)(x)
    assert largest.values.tolist() == [3, 4] and largest.indices.tolist() == [1, 0]


def test_changing_sizes(real, path):
    def function(x):
        return x.softmax(0) if x.shape[0] % 3 else x

    loaded = reloaded(path, function, real.randn(4, 6), dynamic_shapes=[{0: Dim("n", max=50)}])
    for rows in (2, 50, 7):
        real.check(function, real.randn(rows, 6), compiled=loaded)
    with pytest.raises(ValueError, match=r"size 0 of \(52, 6\) must be from 2 to 50"):
        loaded(real.randn(52, 6))
    with pytest.raises(ValueError, match=r"does something else for 'x' of \(9, 6\)"):
        loaded(real.randn(9, 6))


def test_gpt2_in_a_process_without_the_compiler(real, path):
    config = GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=50, use_cache=False)
    model, tokens = GPT2LMHeadModel(config).eval(), torch.randint(50, (2, 9))
    # The examples are on the CPU, as on a machine that has no GPU.
    on_gpu = real.name == "cuda"
    name = "sm_{}{}".format(*torch.cuda.get_device_capability()) if on_gpu else "cpu"
    torch_mlc.compile(model, (tokens,), target=name).save(path)
    tensors = {"tokens": tokens, "logits": model(tokens).logits.detach()}
    safetensors.torch.save_file(tensors, path.with_suffix(".data"))
    script = f"""if True:
        import sys, torch, torch_mlc, safetensors.torch
        data = safetensors.torch.load_file({str(path.with_suffix(".data"))!r}, {real.name!r})
        logits = torch_mlc.load({str(path)!r})(data["tokens"])["logits"]
        loaded = {{"torch_mlir", "llvmlite", "transformers", "torch._dynamo"}} & sys.modules.keys()
        assert not loaded, loaded
        torch.testing.assert_close(logits, data["logits"], atol=1e-4, rtol=1e-4)
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_file_of_version_1():
    """Every later release must run this very file, which `tools/make_format_fixture.py` wrote."""
    loaded = torch_mlc.load(Path(__file__).parents[1] / "Inputs" / "version-1.mlc")
    weight = torch.arange(12.0).view(3, 4) / 8
    for rows in (2, 37):
        x, total = torch.linspace(-1, 1, rows * 4).view(rows, 4), torch.ones(3)
        result, hidden = loaded(x, total), F.linear(x, weight).tanh()
        torch.testing.assert_close(result["shares"], hidden.softmax(0).bfloat16())
        torch.testing.assert_close(total, 1 + hidden.sum(0))


@pytest.fixture(scope="module")
def gpu_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "gpu.mlc"
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU()).bfloat16()
    compiled = torch_mlc.compile(model, (torch.ones(128, 64).bfloat16(),), target="sm_90")
    compiled.save(path)
    return path, compiled.inference.plan


def test_a_gpus_file_has_its_cubins_and_ptx_for_later_cards(gpu_file):
    path, plan = gpu_file
    description, tensors = container.read(path)
    native, portable = (
        read_plan(build["classes"][0]["plan"], lambda name: tensors[name].numpy().tobytes())
        for build in description["builds"]
    )
    kernels = [[s.kernel for s in p.steps if type(s) is Launch] for p in (plan, native, portable)]
    assert kernels[0] == kernels[1] and kernels[0][0].tensor_maps
    assert kernels[2] and all(b".target sm_80\n" in kernel.binary for kernel in kernels[2])


@pytest.mark.filterwarnings("error:.*needs a driver")
@pytest.mark.parametrize(("card", "code"), [(90, "cubin"), (120, "ptx"), (80, None)])
def test_each_card_gets_what_it_can_run(gpu_file, monkeypatch, card, code):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(cards, "card_of", lambda index: Card(card, 100, 1, 1, 1, cuda=13))
    arguments = container.read(gpu_file[0])[0]["builds"], torch.device("cuda", 0), gpu_file[0]
    if code:
        assert machines.choose_build(*arguments)[0]["code"] == code
    else:
        with pytest.raises(LoadError, match="needs sm_90 or a newer GPU, and this is sm_80"):
            machines.choose_build(*arguments)


def test_a_driver_that_is_older_than_the_cubins_gets_the_ptx(gpu_file, monkeypatch):
    own, portable = container.read(gpu_file[0])[0]["builds"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(cards, "card_of", lambda _: Card(90, 100, 1, 1, 1, own["cuda"] - 1))
    with pytest.warns(UserWarning, match=f"needs a driver for CUDA {own['cuda']}"):
        assert machines.choose_build([own, portable], torch.device("cuda", 0), "f")[0] is portable


@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA GPU")
def test_the_ptx_runs_on_a_later_cuda_card(path):
    model, x = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 8), nn.GELU()), torch.randn(5, 64)
    torch_mlc.compile(model, (x,), target="sm_80").save(path)
    torch.testing.assert_close(torch_mlc.load(path)(x.cuda()).cpu(), model(x), atol=1e-4, rtol=0)


def test_the_wrong_machine(small_file, gpu_file, monkeypatch):
    with pytest.raises(LoadError, match="compiled for cpu, and cannot run on cuda"):
        torch_mlc.load(small_file, "cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(LoadError, match="compiled for sm_90, and torch finds no CUDA GPU"):
        torch_mlc.load(gpu_file[0])
    monkeypatch.setattr(machines, "cpu_flags", lambda: [])
    with pytest.raises(LoadError, match=r"compiled for a CPU with .*sse2.*, unlike this one"):
        torch_mlc.load(small_file)
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    with pytest.raises(LoadError, match="for Linux on x86_64, and this is Linux on aarch64"):
        torch_mlc.load(small_file)


def test_every_truncation_and_flipped_bit_is_noticed(small_file, path):
    data = small_file.read_bytes()
    for at in range(0, len(data), 7):
        path.write_bytes(data[:at])
        with pytest.raises(LoadError, match="truncated"):
            torch_mlc.load(path)
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        with pytest.raises(LoadError):
            torch_mlc.load(path)


def test_other_files(small_file, path, monkeypatch):
    with pytest.raises(FileNotFoundError):
        torch_mlc.load(path)
    safetensors.torch.save_file({"x": torch.ones(1)}, path)
    with pytest.raises(LoadError, match="a safetensors file, but no model that torch-mlc saved"):
        torch_mlc.load(path)
    description, tensors = container.read(small_file)
    unknown = json.loads(json.dumps(description).replace("aten.addmm", "yours.addmm"))
    container.write(path, unknown, tensors)
    with pytest.raises(LoadError, match=r"'yours\.addmm\.default' is not an overload"):
        torch_mlc.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", 2)
        container.write(path, description, tensors)
    with pytest.raises(LoadError, match="format version 2, and this torch-mlc reads up to 1"):
        torch_mlc.load(path)


def test_wrong_arguments(small_file):
    loaded = torch_mlc.load(small_file)
    with pytest.raises(ValueError, match=r"'input': expected a torch.float32 tensor of shape \(2,"):
        loaded(torch.ones(3, 4))
    with pytest.raises(RuntimeError, match="'input' requires gradients"):
        loaded(torch.ones(2, 4, requires_grad=True))
    with torch.autocast("cpu"):
        assert loaded(torch.ones(2, 4)).dtype == torch.float32


def test_a_save_that_fails_leaves_the_old_file(path, monkeypatch):
    def fail(tensors, draft, metadata):
        Path(draft).write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(safetensors.torch, "save_file", fail)
    compiled = torch_mlc.compile(torch.sin, (torch.ones(2),))
    with pytest.raises(OSError, match="No space left"):
        compiled.save(path)
    with pytest.raises(FileNotFoundError, match=r"absent/model\.mlc, since there is no folder"):
        compiled.save(path.parent / "absent" / path.name)
    assert path.read_bytes() == b"old" and os.listdir(path.parent) == [path.name]


def test_an_op_that_only_a_cpu_has_is_not_saved_for_a_gpu(path):
    model, x = nn.LSTM(4, 4), torch.ones(1, 2, 4)
    with pytest.raises(CompileError, match=r"chose aten\.mkldnn_rnn_layer\.default, which no GPU"):
        torch_mlc.compile(model, (x,), target="sm_90").save(path)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        torch_mlc.compile(model, (x,), target="sm_90").save(path)
    assert "mkldnn" not in json.dumps(container.read(path)[0])


class Counter(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def test_the_model_is_saved_as_it_is_then(path):
    model, x = nn.Sequential(nn.LeakyReLU(0.1)), -torch.ones(3)
    compiled = torch_mlc.compile(model, (x,))
    model[0].negative_slope = 0.5
    model.append(nn.Linear(3, 2)).register_forward_hook(lambda module, given, result: -result)
    compiled.save(path)
    torch.testing.assert_close(torch_mlc.load(path)(x), model(x))


def test_a_copy_of_a_loaded_model_has_its_own_state(path):
    total, x = torch.zeros(2), torch.ones(2)
    loaded = reloaded(path, lambda x: total.add_(x) * 1, x)
    loaded(x)
    other = copy.deepcopy(loaded)
    assert [model(x)[0] for model in (other, other, loaded)] == [2, 3, 2]


def test_an_object_with_state_is_not_saved(path):
    class Cache:
        total = torch.zeros(2)

    compiled = torch_mlc.compile(lambda x, cache: x + cache.total, (torch.ones(2), Cache()))
    with pytest.raises(torch_mlc.CompileError, match="'cache' is an object"):
        compiled.save(path)
    assert not path.exists()


def test_arguments_may_be_unused_or_returned_and_so_may_state(path):
    def function(unused, x, y):
        return y * 2, x, table

    table, given = torch.randn(3), [torch.randn(n) for n in (2, 3, 4)]
    loaded = reloaded(path, function, *map(torch.zeros_like, given))
    torch.testing.assert_close(loaded(*given), function(*given))
    assert loaded(*given)[1] is given[1]


@pytest.mark.parametrize(
    "example",
    [torch.arange(3).expand(2, 3), torch.arange(4).unfold(0, 3, 1)],
    ids=["expanded", "overlapping"],
)
def test_an_example_whose_elements_share_memory(path, example):
    loaded, x = reloaded(path, lambda x: x * 10, example), torch.arange(6).view(2, 3)
    assert loaded(x).equal(x * 10) and loaded(example).equal(example * 10)


def test_a_file_of_version_1_with_an_expanded_example():
    """Its plan reads one row. It is `x * 10`, saved for `torch.arange(3).expand(2, 3)`."""
    loaded = torch_mlc.load(Path(__file__).parents[1] / "Inputs" / "version-1-expanded.mlc")
    assert loaded(torch.tensor([[1, 5, 2]] * 2)).tolist() == [[10, 50, 20]] * 2
    with pytest.raises(ValueError, match=r"'x': .* whose elements shared memory"):
        loaded(torch.arange(6).view(2, 3))


def test_autograd_learns_of_a_write(path):
    loaded = reloaded(path, lambda x: x.mul_(2).sum(), torch.ones(2))
    x, weight = torch.ones(2), torch.ones(2, requires_grad=True)
    loss = (weight * x).sum()
    loaded(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_order_or_strides_that_the_model_depends_on_are_checked(path):
    x, y = torch.zeros(2, 2), torch.ones(2, 2)
    loaded = reloaded(path, lambda parts: torch.cat([*parts.values()]), {"a": x, "b": y})
    with pytest.raises(TypeError, match="saved for the order 'a', 'b'"):
        loaded({"b": y, "a": x})
    loaded = reloaded(path, lambda parts: parts["a"] - parts["b"], {"a": x, "b": y})
    assert loaded({"b": y, "a": x}).equal(-y)
    # Of a transposed argument this would be a copy, and the argument would stay as it was.
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            loaded = reloaded(path, lambda x: x.flatten().add_(1) * 2, x)
        with pytest.raises(ValueError, match="depends on its strides"):
            loaded(y.T)


class Swapped(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.cos if func is torch.sin else func)(*args, **kwargs or {})


def test_a_mode_is_an_effect_only_if_it_stays_active(path):
    """`create_block_mask` enters one and leaves it."""

    def function(x):
        with Swapped():
            x = torch.sin(x)
        return torch.sin(x)

    x = torch.randn(4)
    for compiled in torch_mlc.compile(function, (x,)), reloaded(path, function, x):
        torch.testing.assert_close(compiled(x), x.cos().sin())
    mode = Swapped()
    lasting = torch_mlc.compile(lambda x: (x + 1, mode.__enter__())[0], (x,))
    with pytest.raises(CompileError, match="changes the active torch function modes"):
        lasting.save(path)


def test_what_cannot_be_saved(path):
    x, wide = torch.ones(2, 2), torch.ones(2, dtype=torch.complex128)
    branches = torch_mlc.compile(
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), (x,)
    )
    for compiled, message in (
        (torch_mlc.compile(Counter(), (x,)), r"changes model\.calls, which a file cannot do"),
        (torch_mlc.compile(lambda xs: xs.pop() * 2, ([x],)), r"changes args\[0\]"),
        (torch_mlc.compile(lambda x: x * random.randint(0, 9), (x,)), "Python's `random`"),
        (torch_mlc.compile(lambda x: x * wide.real, (x,)), "'#0' is torch.complex128"),
        (branches, "cond needs Python code"),
        (torch_mlc.compile(torch.add, (x, x)), "one tensor twice"),
        (torch_mlc.compile(torch.sin, (x,), target="sim"), "for the simulator"),
    ):
        with pytest.raises(CompileError, match=message):
            compiled.save(path)
    assert not path.exists()

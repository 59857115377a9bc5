"""Any NVIDIA card from `sm_80` on, and any number of its SMs."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from contention import busy_kernels, check_beside
from tools.accuracy import compare_runs

import torch_mlc
from torch_mlc.driver.build import plan_for
from torch_mlc.passes.library.heuristics import UNPROVEN
from torch_mlc.plan import Launch, LibraryCall
from torch_mlc.runtime import devices
from torch_mlc.runtime.executable import Executable
from torch_mlc.targets.cards import Card
from torch_mlc.targets.description import TARGET_NAMES, find_target
from torch_mlc.targets.nvptx import ptxas_for

BF16 = torch.bfloat16
on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA GPU")


def llama_layer(x, angles, keys, values, norm, qkv, out, gate_up, down):
    def rotated(t):
        return t * angles.cos() + torch.cat([-t[..., 32:], t[..., :32]], -1) * angles.sin()

    heads = F.linear(F.rms_norm(x, norm.shape, norm), qkv).unflatten(-1, (-1, 64)).transpose(1, 2)
    q, k, v = heads.split([4, 2, 2], 1)
    k, v = torch.cat([keys, rotated(k)], 2), torch.cat([values, v], 2)
    mixed = F.scaled_dot_product_attention(rotated(q), k, v, enable_gqa=True)
    x = x + F.linear(mixed.transpose(1, 2).flatten(2), out)
    gate, up = F.linear(F.rms_norm(x, norm.shape, norm), gate_up).chunk(2, -1)
    return x + F.linear(F.silu(gate) * up, down)


def llama_arguments(batch, tokens, device="cpu"):
    shapes = [(batch, tokens, 256), (tokens, 64), *[(batch, 2, 96, 64)] * 2, (256,)]
    weights = [(512, 256), (256, 256), (1024, 256), (256, 512)]
    made = [*map(torch.randn, shapes), *(torch.randn(shape) / 16 for shape in weights)]
    return [tensor.to(device, BF16) for tensor in made]


@pytest.fixture(scope="module")
def decoding_step():
    return torch_mlc.compile(llama_layer, llama_arguments(4, 1), target="sm_80").inference.source


@pytest.mark.parametrize("name", [*TARGET_NAMES[1:-1], "sm_135"])
def test_every_gpu_generates_a_whole_llama_layer(decoding_step, name):
    steps = plan_for(decoding_step, target := find_target(name)).steps
    assert not [step.reason for step in steps if isinstance(step, LibraryCall)]
    binaries = [step.kernel.binary for step in steps if isinstance(step, Launch)]
    start = b"\x7fELF" if ptxas_for(target) else b"//"
    assert len(binaries) > 4 and all(binary.startswith(start) for binary in binaries)
    assert name != "sm_135" or all(b".target sm_80" in binary for binary in binaries)


@pytest.mark.parametrize(
    ("function", "shapes", "is_generated"),
    [
        (F.linear, [(1, 8192), (8192, 8192)], True),
        (F.linear, [(32, 4096), (4096, 4096)], True),
        (F.linear, [(2048, 4096), (4096, 4096)], False),
        (F.scaled_dot_product_attention, [(8, 32, 1, 128), *[(8, 32, 4096, 128)] * 2], True),
        (F.scaled_dot_product_attention, [(8, 32, 2048, 128)] * 3, False),
    ],
    ids=["gemv", "few rows", "large", "decoding", "prefill"],
)
def test_an_untuned_card_leaves_only_much_arithmetic_to_the_library(function, shapes, is_generated):
    arguments = [torch.empty(shape, dtype=BF16) for shape in shapes]
    calls = torch_mlc.explain(function, arguments, target="sm_89").library_calls
    assert [call.reason for call in calls] == [UNPROVEN] * (not is_generated)


def test_the_card_gives_the_amounts_and_the_name_the_instructions():
    card = Card(90, 114, 227 << 10, 25 << 20, 1212, cuda=12)
    own, held, usual = find_target("sm_90", card), find_target("sm_80", card), find_target("sm_90")
    assert (own.processors, own.has_wgmma, own.cuda) == (114, True, 12)
    assert 2 * own.costs.memory_bytes == usual.costs.memory_bytes
    assert 2 * own.costs.cache_capacity == usual.costs.cache_capacity
    assert (held.processors, held.chip, held.runs_on, held.has_tma) == (
        114,
        "sm_80",
        "sm_90",
        False,
    )
    assert held.shared_memory_bytes == find_target("sm_80").shared_memory_bytes
    assert find_target("sm_100", card) == find_target("sm_100")
    assert find_target("sm_90", card._replace(capability=100)) == usual
    unknown = find_target("sm_135", card._replace(capability=135, memory_bytes=0))
    assert (unknown.chip, unknown.shared_memory_bytes) == ("sm_80", 227 << 10)
    assert unknown.costs.memory_bytes > 0


def test_an_old_card_is_refused_by_name():
    with pytest.raises(torch_mlc.CompileError, match=r"sm_75 is too old.*capability 8\.0"):
        torch_mlc.compile(torch.relu, (torch.ones(2),), target="sm_75")


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


PERSISTENT = {
    "matmul": (F.linear, [(1300, 64), (512, 64)]),
    "attention": (causal, [(1, 4, 384, 128)] * 3),
}


@pytest.mark.parametrize("name", PERSISTENT)
def test_a_persistent_kernel_takes_any_number_of_blocks(name, set_processors):
    def with_blocks(step, count):
        return replace(step, kernel=replace(step.kernel, blocks=step.kernel.blocks * 0 + count))

    function, shapes = PERSISTENT[name]
    set_processors(2)
    arguments = [torch.randn(shape, dtype=BF16) for shape in shapes]
    compiled = torch_mlc.compile(function, arguments, target="sim", library_calls=False)
    assert compare_runs(compiled, function, arguments) is None
    (launch,), expected = (plan := compiled.inference.plan).steps, compiled(*arguments)
    for count in (3, 16):
        other = replace(plan, steps=(with_blocks(launch, count * launch.kernel.persistent),))
        assert torch.equal(Executable(other, torch.device("cpu"))(arguments)[0], expected)


@on_gpu
@pytest.mark.parametrize("is_saved", [False, True], ids="cuda-{}".format)
def test_a_stream_with_fewer_sms_gets_fewer_blocks(is_saved, tmp_path, monkeypatch):
    from cuda.bindings import driver

    from torch_mlc.runtime.cuda.driver import check
    from torch_mlc.runtime.dispatch.gpu import GpuKernel

    arguments = [torch.randn(4096, 1024, dtype=BF16, device="cuda") for _ in range(2)]
    compiled = torch_mlc.compile(F.linear, arguments, library_calls=False)
    if is_saved:
        compiled.save(tmp_path / "model.mlc")
        compiled = torch_mlc.load(tmp_path / "model.mlc")
    expected, device = compiled(*arguments), check(driver.cuDeviceGet(0), "")
    kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = check(driver.cuDeviceGetDevResource(device, kind), "")
    part = driver.cuDevSmResourceSplitByCount(1, whole, 0, 16)[1][0]
    description = check(driver.cuDevResourceGenerateDesc([part], 1), "")
    green = check(driver.cuGreenCtxCreate(description, device, 1), "")
    stream = torch.cuda.ExternalStream(int(check(driver.cuGreenCtxStreamCreate(green, 1, 0), "")))
    grids, run = [], GpuKernel.run
    monkeypatch.setattr(GpuKernel, "run", lambda k, *a: (grids.append(k.blocks), run(k, *a)))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        assert all(torch.equal(compiled(*arguments), expected) for _ in range(4))
    assert grids == [part.sm.smCount] * 4


@on_gpu
@pytest.mark.parametrize("sizes", [(1, 1), (16, 1), (8, 512)], ids="cuda-{0[0]}x{0[1]}".format)
@pytest.mark.parametrize("library_calls", [True, False])
def test_a_newer_card_runs_the_oldest_instructions(sizes, library_calls, tmp_path):
    arguments = llama_arguments(*sizes, device="cuda")
    compiled = torch_mlc.compile(
        llama_layer, arguments, target="sm_80", library_calls=library_calls
    )
    assert ".target sm_80" in compiled.ir("ptx")
    assert compare_runs(compiled, llama_layer, arguments) is None
    check_beside(busy_kernels(), lambda: compiled(*arguments))
    compiled.save(tmp_path / "model.mlc")
    assert compare_runs(torch_mlc.load(tmp_path / "model.mlc"), llama_layer, arguments) is None


@on_gpu
@pytest.mark.parametrize("sizes", [(16, 1), (8, 512)], ids="cuda-{0[0]}x{0[1]}".format)
def test_a_hopper_runs_what_later_cards_get(sizes, monkeypatch):
    def without_wgmma(*arguments):
        return replace(find_target(*arguments), has_wgmma=False, has_tuned_matmuls=False)

    monkeypatch.setattr(devices, "find_target", without_wgmma)
    arguments = llama_arguments(*sizes, device="cuda")
    compiled = torch_mlc.compile(llama_layer, arguments, library_calls=False)
    assert "wgmma" not in compiled.ir("ptx")
    assert compare_runs(compiled, llama_layer, arguments) is None
    check_beside(busy_kernels(), lambda: compiled(*arguments))

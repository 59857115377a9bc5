"""Attention under schedules that are written into the `fused` level, on a GPU of few SMs."""

import re

import pytest
import torch
from tools.accuracy import compare_runs
from tools.sass import disassemble
from torch.nn.functional import scaled_dot_product_attention

import torch_mlc
from torch_mlc.compiler import compile_plan, ir_at
from torch_mlc.errors import CompileError
from torch_mlc.jit import variant_builder
from torch_mlc.targets.description import find_target

BF16 = torch.bfloat16


def plain(q, k, v):
    return (q @ k.mT / 6).softmax(-1) @ v


def causal(q, k, v):
    return scaled_dot_product_attention(q, k, v, is_causal=True).contiguous()


def window(q, k, v):
    visible = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(9).triu(-70)
    return (9 * (q @ k.mT / 50).tanh()).where(visible, -torch.inf).softmax(-1) @ v


def computed(q, k, v):
    """The queries come by TMA, and the rest through registers."""
    return plain(q, k[:, :, :120] * 2, v[:, :, :120].abs())


# The target, the schedule, the function, and the heads, their length, their size and its dtype.
CASES = {
    "two_warpgroups": ("sm_90", '"wgmma", [128, 32, 64], 8, 1, 2, 1', plain, 3, 150, 32, BF16),
    "uneven_rounds": ("sm_90", '"wgmma", [128, 32, 128], 8, 1, 3, 1', causal, 3, 300, 32, BF16),
    "first_step": ("sm_90", '"wgmma", [128, 64, 32], 8, 1, 4, 1', window, 2, 260, 40, torch.half),
    "one_step": ("sm_90", '"wgmma", [128, 32, 128], 8, 1, 2, 1', plain, 5, 100, 32, BF16),
    "two_slabs": ("sm_90", '"wgmma", [128, 32, 32], 4, 1, 2, 1', causal, 1, 130, 64, BF16),
    "mixed_feeds": ("sm_90", '"wgmma", [128, 32, 32], 8, 1, 2, 1', computed, 5, 128, 32, BF16),
    "mma_boxes": ("sm_90", '"mma", [32, 32, 32], 2, 1, 2, 1', causal, 3, 100, 32, BF16),
    "fma_boxes": ("sm_90", '"fma", [32, 32, 16], 2, 1, 2, 1', plain, 1, 50, 24, torch.float32),
    "copies": ("sm_80", '"mma", [128, 64, 32], 8, 1, 2, 1', window, 2, 260, 64, BF16),
    "one_stage": ("sm_80", '"mma", [32, 32, 32], 1, 1, 1, 1', causal, 1, 70, 32, BF16),
    "exact": ("sm_80", '"fma", [32, 32, 16], 2, 1, 2, 1', causal, 1, 50, 24, torch.float32),
}


@pytest.fixture(params=["sim", "cuda"])
def machine(request, set_processors):
    set_processors(2)
    if request.param == "sim":
        return find_target("sim")
    if not torch.cuda.is_available():
        pytest.skip("torch finds no CUDA GPU")
    return find_target("sm_{}{}".format(*torch.cuda.get_device_capability()))


def compiled_under(schedule, function, arguments, written_for, machine, monkeypatch):
    def plan_for(source, _):
        fused = ir_at(source, written_for, "fused")
        fused, count = re.subn(r"#mlc.dot_schedule<.*?>", f"#mlc.dot_schedule<{schedule}>", fused)
        assert count == 1
        gpu = ir_at(ir_at(fused, written_for, "tiled"), written_for, "gpu")
        return compile_plan(gpu.replace(written_for.name, machine.name), machine)

    monkeypatch.setattr(variant_builder, "plans_for", lambda all, t: [plan_for(s, t) for s in all])
    return torch_mlc.compile(function, arguments, target=machine.name, library_calls=False)


@pytest.mark.parametrize("name", CASES)
def test_schedule(name, machine, monkeypatch):
    written_for, schedule, function, *shape, dtype = CASES[name]
    if written_for == "sm_90" and not machine.has_wgmma:
        pytest.skip(f"{machine.name} has no wgmma")
    torch.manual_seed(0)
    on_cpu = [torch.randn(1, *shape).to(dtype) for _ in range(3)]
    arguments = [tensor.to("cpu" if machine.simulated else "cuda") for tensor in on_cpu]
    compiled = compiled_under(
        schedule, function, arguments, find_target(written_for), machine, monkeypatch
    )
    first = compiled(*arguments)
    # Eager runs on the CPU, because cuBLAS's kernels fail under compute-sanitizer's racecheck.
    assert compare_runs(lambda *_: first.cpu(), function, on_cpu) is None
    for _ in range(0 if machine.simulated else 20):
        assert torch.equal(compiled(*arguments), first)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ('"wgmma", [64, 32, 64], 4, 2, 2, 1', "attention has one team"),
        ('"wgmma", [64, 32, 48], 4, 1, 2, 1', "a step has a multiple of 32 keys"),
        ('"wgmma", [64, 256, 128], 4, 1, 2, 1', "a thread has room for 192"),
        ('"fma", [64, 32, 64], 4, 1, 2, 1', "'fma' cannot multiply these operands"),
    ],
)
def test_an_impossible_schedule_is_refused(schedule, message, monkeypatch):
    sim, arguments = find_target("sim"), [torch.empty(1, 1, 64, 32, dtype=BF16) for _ in range(3)]
    with pytest.raises(CompileError, match=message):
        compiled_under(schedule, plain, arguments, sim, sim, monkeypatch)


@pytest.mark.parametrize(
    ("target", "function", "size", "opcode"),
    [
        ("sm_90", window, 128, "HGMMA"),
        ("sm_90", causal, 256, "HGMMA"),
        ("sm_80", causal, 64, "HMMA"),
        ("sm_86", causal, 128, "HMMA"),
    ],
)
def test_default_kernel_uses_tensor_cores_and_does_not_spill(target, function, size, opcode):
    arguments = [torch.empty(2, 16, 2048, size, dtype=BF16) for _ in range(3)]
    compiled = torch_mlc.compile(function, arguments, target=target, library_calls=False)
    step = compiled.inference.plan.steps[0]
    sass = disassemble(step.kernel.binary)
    assert opcode in sass.opcodes
    assert sass.stack_bytes == 0

"""Matmuls under schedules that are written into the `fused` level, as a person would.

The default would give problems this small only a few of them.
"""

import re
from dataclasses import dataclass
from typing import Any

import pytest
import torch
from tools.accuracy import compare_runs
from tools.sass import disassemble
from torch.nn import functional
from torch.utils import _pytree as pytree

import torch_mlc
from torch_mlc.compiler import compile_plan, ir_at
from torch_mlc.jit import variant_builder
from torch_mlc.report import report_of
from torch_mlc.runtime.executable import Executable
from torch_mlc.targets.description import TARGET_NAMES, find_target

WGMMA, MMA, FMA = "mlc.warpgroup_mma", "mlc.warp_mma", "math.fma"
BOXES, COPIES, COMPUTED = "mlc.copy_box", "mlc.copy_async", "computed"
CLUSTER, TRADE = "nvvm.cluster.arrive", "nvvm.setmaxregister"
MULTICAST, FENCE = r"multicast = 3", "nvvm.fence.proxy"
LEFT_MULTICAST = r'copy_box"\(%arg0.*multicast = 3'
ROUNDS = "rounds"
PROCESSORS = 4


def transposed(swizzle):
    return rf"#mlc.matrix<{swizzle} [^>]*true>"


def residual(x, w, bias, y):
    return functional.linear(x, w, bias).relu() + y


def gated(x, gate, up):
    return functional.silu(x @ gate.T) * (x @ up.T)


def three(x, *weights):
    return [x @ w.T for w in weights]


def normed(x, w, scale, bias):
    return functional.gelu(functional.layer_norm(x, scale.shape, scale, bias) @ w.T)


def convolved(x, w, bias):
    """Its arguments are channels-last."""
    return functional.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), bias, padding=1).relu()


def looked_up(x, w, table, places):
    return x @ w.T + table[(places * 8).long().clamp(-50, 49)]


def nt(x, w):
    return x @ w.mT


def nn(x, w):
    return x @ w


def tn(x, w):
    return x.mT @ w


@dataclass(frozen=True)
class Case:
    """`shows` must be found at the `gpu` level, or else the case tests something else."""

    function: Any
    shapes: list[tuple[int, ...]]
    schedule: str
    shows: list[str]
    dtype: torch.dtype = torch.bfloat16
    tf32: bool = False
    kernels: int = 1


def with_epilogue(rows, columns, k):
    return [(rows, k), (columns, k), (columns,), (rows, columns)]


CONVOLUTION = [(3, 9, 7, 32), (40, 3, 3, 32), (40,)]
NORM = [(20, 200), (48, 200), (200,), (200,)]
F16, F32 = torch.float16, torch.float32

# A schedule is: instruction, [rows, columns, K], warps, teams, stages, cluster.
HOPPER = {
    "wgmma": Case(
        residual, with_epilogue(100, 72, 328), '"wgmma", [64, 48, 64], 4, 1, 3, 1', [WGMMA, BOXES]
    ),
    "swizzle-32": Case(
        nn, [(70, 136), (136, 88)], '"wgmma", [64, 48, 64], 4, 1, 2, 1', [transposed(32)], F16
    ),
    "swizzle-64": Case(
        nn, [(2, 60, 264), (2, 264, 104)], '"wgmma", [64, 96, 128], 4, 1, 2, 1', [transposed(64)]
    ),
    "swizzle-128": Case(
        tn, [(136, 120), (136, 136)], '"wgmma", [128, 128, 64], 4, 1, 2, 1', [transposed(128)]
    ),
    "persistent": Case(
        nt, [(300, 136), (88, 136)], '"wgmma", [128, 32, 64], 8, 1, 4, 1', [ROUNDS, TRADE]
    ),
    "two-teams": Case(
        residual, with_epilogue(300, 88, 136), '"wgmma", [64, 32, 64], 4, 2, 4, 1', [ROUNDS, TRADE]
    ),
    "multicast": Case(
        nt, [(300, 136), (88, 136)], '"wgmma", [128, 32, 64], 8, 1, 2, 2', [ROUNDS, MULTICAST]
    ),
    "multicast-two-teams": Case(
        nn, [(300, 72), (72, 136)], '"wgmma", [64, 64, 64], 4, 2, 3, 2', [ROUNDS, MULTICAST]
    ),
    "multicast-across": Case(
        nt, [(300, 136), (56, 136)], '"wgmma", [128, 32, 64], 8, 1, 2, 2', [LEFT_MULTICAST]
    ),
    "multicast-one-wave": Case(
        nt, [(100, 136), (88, 136)], '"wgmma", [64, 64, 64], 4, 1, 4, 2', [MULTICAST]
    ),
    "odd-eights": Case(
        residual, with_epilogue(150, 136, 72), '"wgmma", [64, 120, 64], 4, 1, 2, 1', ["<60xf32>"]
    ),
    "swapped": Case(
        residual, with_epilogue(100, 200, 136), '"wgmma", [40, 128, 64], 8, 1, 3, 1', ["<20xf32>"]
    ),
    "swapped-two-teams": Case(
        nn, [(2, 150, 72), (2, 72, 136)], '"wgmma", [48, 64, 64], 4, 2, 3, 2', [ROUNDS, MULTICAST]
    ),
    "split-unevenly": Case(
        tn, [(4200, 40), (4200, 24)], '"wgmma", [64, 32, 128], 4, 1, 3, 1', [BOXES], kernels=2
    ),
    "split-with-a-step-too-long": Case(
        nt, [(40, 4200), (64, 4200)], '"wgmma", [64, 64, 384], 4, 1, 2, 1', [COPIES], kernels=2
    ),
    "wgmma-copies": Case(
        convolved, CONVOLUTION, '"wgmma", [64, 16, 64], 4, 2, 3, 1', [ROUNDS, COPIES, BOXES]
    ),
    "wgmma-computed": Case(
        lambda x, w: x.relu() @ w.T,
        [(70, 136), (40, 136)],
        '"wgmma", [64, 48, 64], 4, 1, 2, 1',
        [WGMMA, COMPUTED, BOXES],
    ),
    "gather": Case(
        looked_up,
        [(300, 72), (88, 72), (50, 88), (300,)],
        '"wgmma", [64, 32, 64], 4, 2, 4, 1',
        [ROUNDS, TRADE, "cf.assert"],
    ),
    "box-after-computed": Case(
        lambda x, a, b: (x @ a.relu()) * (x @ b),
        [(40, 72), (72, 32), (72, 32)],
        '"wgmma", [64, 32, 64], 4, 1, 2, 1',
        [transposed(64), COMPUTED, BOXES],
    ),
    "sum-masked-out": Case(
        lambda x, w, y: (x @ w).masked_fill(y.new_ones(32, dtype=torch.bool), 1) + y,
        [(40, 136), (136, 32), (40, 32)],
        '"wgmma", [64, 32, 64], 4, 1, 2, 1',
        [BOXES],
    ),
    "gated": Case(
        gated, [(70, 136), (56, 136), (56, 136)], '"wgmma", [64, 32, 64], 4, 1, 2, 1', [WGMMA]
    ),
    "three-products": Case(
        three, [(30, 72), *[(40, 72)] * 3], '"mma", [32, 16, 64], 2, 1, 2, 1', [MMA, BOXES], F16
    ),
    "split-depth": Case(
        nt, [(40, 2048), (24, 2048)], '"wgmma", [64, 32, 128], 4, 1, 3, 1', [WGMMA], kernels=2
    ),
    "norm": Case(normed, NORM, '"mma", [16, 32, 256], 1, 1, 1, 1', [MMA, COMPUTED, BOXES]),
    "tf32": Case(
        nt, [(40, 100), (24, 100)], '"mma", [32, 32, 32], 2, 1, 2, 1', [MMA, BOXES], F32, tf32=True
    ),
    "mma-multicast": Case(
        nt, [(300, 200), (88, 200)], '"mma", [128, 32, 64], 8, 1, 2, 2', [MMA, MULTICAST, FENCE]
    ),
    "mma-computed": Case(
        lambda x, w: x.relu() @ w.T,
        [(30, 200), (40, 200)],
        '"mma", [32, 48, 64], 2, 1, 2, 1',
        [MMA, COMPUTED, BOXES, FENCE],
    ),
    "fma": Case(nt, [(40, 100), (24, 100)], '"fma", [32, 16, 32], 2, 1, 2, 1', [FMA, BOXES], F32),
}
AMPERE = {
    "mma": Case(
        residual, with_epilogue(100, 40, 200), '"mma", [64, 32, 64], 2, 1, 3, 1', [MMA, COPIES]
    ),
    "swizzle-32-64": Case(
        tn, [(136, 40), (136, 56)], '"mma", [32, 48, 64], 2, 1, 2, 1', ["transposed", COPIES], F16
    ),
    "persistent": Case(
        nn, [(300, 72), (72, 136)], '"mma", [128, 64, 64], 8, 1, 3, 1', [ROUNDS, "transposed"]
    ),
    "convolution": Case(
        convolved, CONVOLUTION, '"mma", [64, 16, 64], 4, 2, 2, 1', [ROUNDS, COPIES]
    ),
    "odd-sizes": Case(
        residual, with_epilogue(37, 45, 83), '"mma", [32, 32, 64], 2, 1, 1, 1', [MMA]
    ),
    "gated": Case(gated, [(30, 72), (24, 72), (24, 72)], '"mma", [32, 16, 64], 1, 1, 2, 1', [MMA]),
    "norm": Case(normed, NORM, '"mma", [16, 16, 256], 1, 1, 1, 1', [COMPUTED, COPIES]),
    "tf32": Case(
        nn, [(40, 100), (100, 24)], '"mma", [32, 32, 32], 2, 1, 2, 1', [MMA], F32, tf32=True
    ),
    "fma": Case(nt, [(40, 100), (24, 100)], '"fma", [16, 32, 32], 1, 1, 3, 1', [FMA, COPIES], F32),
}


@pytest.fixture(autouse=True)
def restored_precision():
    before = torch.backends.cuda.matmul.allow_tf32
    yield
    torch.backends.cuda.matmul.allow_tf32 = before


@pytest.fixture(params=["sim", "cuda"])
def machine(request, set_processors):
    """The target that runs the kernels. With so few SMs, small problems take several rounds."""
    set_processors(PROCESSORS)
    if request.param == "sim":
        return find_target("sim")
    if not torch.cuda.is_available():
        pytest.skip("torch finds no CUDA GPU")
    return find_target("sm_{}{}".format(*torch.cuda.get_device_capability()))


def check(case, written_for, machine, monkeypatch):
    """Lowers to the `gpu` level for one target, and from there for the machine at hand."""
    levels = {}

    def plan_for(source, _):
        schedule = f"#mlc.dot_schedule<{case.schedule}>"
        fused = ir_at(source, written_for, "fused")
        fused, count = re.subn(r"#mlc.dot_schedule<.*?>", schedule, fused)
        assert count == 1
        levels["tiled"] = ir_at(fused, written_for, "tiled")
        levels["gpu"] = ir_at(levels["tiled"], written_for, "gpu")
        return compile_plan(levels["gpu"].replace(written_for.name, machine.name), machine)

    monkeypatch.setattr(variant_builder, "plans_for", lambda all, t: [plan_for(s, t) for s in all])
    torch.backends.cuda.matmul.allow_tf32 = case.tf32
    torch.manual_seed(0)
    # TF32 holds small integers exactly, so it does not matter whether eager uses it too.
    make = (lambda shape: torch.randint(-9, 10, shape)) if case.tf32 else torch.randn
    device = "cpu" if machine.simulated else "cuda"
    arguments = [make(shape).to(device, case.dtype) for shape in case.shapes]
    compiled = torch_mlc.compile(case.function, arguments, target=machine.name, library_calls=False)

    assert len(report_of(compiled.inference.plan).kernels) == case.kernels
    assert [feature for feature in case.shows if not shows(feature, **levels)] == []
    results = []

    def run(*_):
        results.append(compiled(*arguments))
        return pytree.tree_map(torch.Tensor.cpu, results[-1])

    # Eager runs on the CPU, because cuBLAS's kernels fail under compute-sanitizer's racecheck.
    assert compare_runs(run, case.function, [tensor.cpu() for tensor in arguments]) is None
    for _ in range(1 if machine.simulated else 20):
        torch.testing.assert_close(compiled(*arguments), results[0], rtol=0, atol=0)
    return levels["gpu"]


def block_count(text):
    alias = re.search(r"mlc.blocks = (#map\d*)", text)[1]
    return int(re.search(rf"{alias} = affine_map<\(\) -> \((\d+)", text)[1])


def shows(feature, tiled, gpu):
    if feature == ROUNDS:
        tiles, blocks = map(block_count, (tiled, gpu))
        return blocks == PROCESSORS and tiles > 2 * blocks
    if feature == COMPUTED:  # A ring holds floats, and the epilogue's scratch holds integers.
        return re.search(r"vector.store .* memref<\d+xb?f\d+, 3>", gpu)
    return re.search(feature, gpu)


@pytest.mark.parametrize("name", HOPPER)
def test_hopper_schedule(name, machine, monkeypatch):
    if not machine.has_wgmma:
        pytest.skip(f"{machine.name} has no wgmma")
    check(HOPPER[name], machine, machine, monkeypatch)


@pytest.mark.parametrize("name", AMPERE)
def test_ampere_schedule(name, machine, monkeypatch):
    gpu = check(AMPERE[name], find_target("sm_80"), machine, monkeypatch)
    assert not re.search("|".join((WGMMA, BOXES, CLUSTER, TRADE, "griddepcontrol")), gpu)


def gelu(x, w, bias):
    return functional.gelu(functional.linear(x, w, bias))


FULL_SIZE = {
    "large": (nt, [(4096, 4096)] * 2),
    "small": (nt, [(128, 768), (768, 768)]),
    "gelu": (gelu, [(8192, 1024), (4096, 1024), (4096,)]),
    "gated": (gated, [(8192, 2048), (5632, 2048), (5632, 2048)]),
    "convolution": (convolved, [(64, 56, 56, 128), (128, 3, 3, 128), (128,)]),
}
OPCODES = {"sm_90": {"HGMMA", "UTMALDG"}, "sm_80": {"HMMA", "LDSM", "LDGSTS"}}


def assemble(function, shapes, target):
    arguments = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
    compiled = torch_mlc.compile(function, arguments, target=target, library_calls=False)
    (step,) = compiled.inference.plan.steps
    return disassemble(step.kernel.binary)


@pytest.mark.parametrize("target", OPCODES)
@pytest.mark.parametrize("name", FULL_SIZE)
def test_default_kernel_uses_tensor_cores_and_does_not_spill(name, target):
    sass = assemble(*FULL_SIZE[name], target)
    assert OPCODES[target] <= set(sass.opcodes)
    assert sass.stack_bytes == 0


def test_a_tile_leaves_registers_for_what_the_epilogue_loads():
    def function(x, w, residual, mask):
        total = x @ w + residual
        return total, torch.where(mask, 0, total)

    x, w = torch.empty(8192, 672).half(), torch.empty(672, 672).half()
    compiled = torch_mlc.compile(function, (x, w, x.clone(), x > 0), target="sm_90")
    (step,) = compiled.inference.plan.steps
    assert disassemble(step.kernel.binary).stack_bytes <= 32


@pytest.mark.parametrize("target", [name for name in TARGET_NAMES[1:-1] if name not in OPCODES])
def test_a_product_assembles_for_every_other_gpu(target):
    try:
        sass = assemble(*FULL_SIZE["small"], target)
    except torch_mlc.CompileError as error:
        if not re.search("Cannot decode architecture|not contain device code", error.message):
            raise
        pytest.skip("it compiles, but this triton's tools are too old to show its instructions")
    assert "HMMA" in sass.opcodes
    assert sass.stack_bytes == 0


def test_a_call_in_the_epilogue_leaves_the_trade_of_registers_possible():
    """A failed index check calls the driver. With too few registers, the trade would never end."""
    sass = assemble(looked_up, [(4096, 128), (1024, 128), (50, 1024), (4096,)], "sm_90")
    more, fewer = (int(text.split()[-1], 16) for text in sass.instructions if "USETMAXREG" in text)
    assert "CALL" in sass.opcodes
    assert 2 * more + fewer <= 3 * sass.registers


# The matmul has static sizes, but it reads part of a matrix whose width is a symbol.
BESIDE_A_SYMBOL = """
!square = tensor<32x32xf32>
func.func @main(%x: !square, %wide: tensor<32x?xf32>) -> !square {
  %part = tensor.extract_slice %wide[0, 0] [32, 32] [1, 1] : tensor<32x?xf32> to !square
  %y = linalg.matmul ins(%x, %part : !square, !square) outs(%part : !square) -> !square
  return %y : !square
}
"""


def test_a_product_among_symbolic_sizes(machine):
    assert "mlc.matmul" in ir_at(BESIDE_A_SYMBOL, machine, "fused")
    device = torch.device("cpu" if machine.simulated else "cuda")
    executable = Executable(compile_plan(BESIDE_A_SYMBOL, machine), device)
    for width in (32, 45):
        x, wide = (torch.randint(-9, 10, (32, n), device=device).float() for n in (32, width))
        (result,) = executable([x, wide])
        assert torch.equal(result, torch.addmm(wide[:, :32], x, wide[:, :32]))

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from tools.sass import disassemble

from torch_mlc.errors import CompileError
from torch_mlc.targets import nvptx, toolkit
from torch_mlc.targets.cubin import spills_halves
from torch_mlc.targets.description import TARGET_NAMES, find_target
from torch_mlc.targets.nvptx import assemble, to_ptx

SM_90 = find_target("sm_90")


def kernel(body, declarations=""):
    return f"""{declarations}
define ptx_kernel void @kernel(ptr %p) {{
  %x = load float, ptr %p
  {body}
  store float %y, ptr %p
  ret void
}}"""


def calling(function):
    return kernel(f"%y = call float @{function}(float %x)", f"declare float @{function}(float)")


@pytest.mark.parametrize("name", [name for name in TARGET_NAMES if name != "cpu"])
def test_every_gpu_target_assembles(name, tmp_path):
    target = find_target(name)
    cubin, ptx = tmp_path / "kernel.cubin", to_ptx(calling("__nv_sinf"), target)
    cubin.write_bytes(assemble(ptx, target))
    assert f".target {target.chip}" in ptx
    if name == "sm_110" and nvptx.ptxas_for(target) is None:  # It needs one of CUDA 13.
        assert cubin.read_bytes() == ptx.encode() + b"\0"
        return
    listing = subprocess.check_output([toolkit.cuobjdump(), "--dump-elf", cubin], text=True)
    assert f"sm={target.chip.removeprefix('sm_').removesuffix('a')}" in listing
    assert ".text.kernel" in listing


def test_only_flagged_arithmetic_is_contracted():
    body = "%m = fmul {0} float %x, 3.000000e-01\n %y = fadd {0} float %m, %x"
    separate = to_ptx(kernel(body.format("")), SM_90)
    assert "mul.rn.f32" in separate and "add.rn.f32" in separate and "fma" not in separate
    assert "fma.rn.f32" in to_ptx(kernel(body.format("contract")), SM_90)


def test_libdevice_is_inlined_exact_and_keeps_subnormals():
    ptx = to_ptx(calling("__nv_sqrtf"), SM_90)
    assert "sqrt.rn.f32" in ptx
    assert ".ftz" not in ptx and ".func" not in ptx


def test_threads_get_the_same_code():
    def build(function):
        ptx = to_ptx(calling(function), SM_90)
        return ptx, assemble(ptx, SM_90)

    functions = ["__nv_erff", "__nv_tanhf", "__nv_cosf"] * 2
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(build, functions)) == [build(function) for function in functions]


def test_newer_attributes_of_intrinsics_are_accepted():
    declarations = "declare float @llvm.fabs.f32(float) #0\nattributes #0 = { not_in_llvm_22 }"
    body = "%y = call float @llvm.fabs.f32(float %x)"
    assert "abs.f32" in to_ptx(kernel(body, declarations), SM_90)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("not llvm", "LLVM rejects"),
        (calling("__nv_missing"), "libdevice has no function __nv_missing"),
        (calling("llvm.nvvm.missing"), "does not have the intrinsic llvm.nvvm.missing"),
        (calling("missing"), "ptxas cannot assemble(?s:.*)missing"),
    ],
    ids=["syntax", "libdevice", "intrinsic", "extern"],
)
def test_bad_code_is_named(source, message):
    with pytest.raises(CompileError, match=message):
        assemble(to_ptx(source, SM_90), SM_90)


def test_wrong_targets_are_named():
    with pytest.raises(CompileError, match=r"unknown target 'sm_9'.*cpu, sm_80.*sim"):
        find_target("sm_9")
    with pytest.raises(CompileError, match="needs a GPU target"):
        to_ptx("", find_target("cpu"))


def test_finding_a_gpu_and_its_tools_loads_nothing_heavy():
    script = """
import sys
from torch_mlc.targets import description, toolkit
description.find_target("sim"), toolkit.ptxas_for("sm_80")
print(sorted({"llvmlite", "torch", "triton"} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def crowded(element, count):
    """It holds more values than a thread has registers for, and later gives each a partner."""
    pair, lines = f"<2 x {element}>", []
    for n in range(count):
        lines += [
            f"%p{n} = getelementptr {pair}, ptr %p, i32 {n}",
            f"%x{n} = load volatile {pair}, ptr %p{n}",
            f"%high{n} = extractelement {pair} %x{n}, i32 1",
            f"%y{n} = select i1 %flag, {element} %high{n}, {element} 0.0",
        ]
    for n in range(count):
        lines += [
            f"%z{n} = load volatile {pair}, ptr %p{n}",
            f"%a{n} = insertelement {pair} %z{n}, {element} %y{n}, i32 {n % 2}",
            f"%b{n} = fmul {pair} %a{n}, %z{n}",
            f"store volatile {pair} %b{n}, ptr %p{n}",
        ]
    start = 'define ptx_kernel void @kernel(ptr %p, i1 %flag) "nvvm.maxntid"="1024" {'
    return to_ptx("\n".join([start, *lines, "ret void", "}"]), SM_90)


@pytest.mark.parametrize(("element", "is_at_risk"), [("half", True), ("float", False)])
def test_a_kernel_that_would_spill_half_a_register_is_optimised_less(element, is_at_risk):
    ptx = crowded(element, 150)
    usual, _ = nvptx._run_ptxas(ptx, SM_90, "--minnctapersm=1")
    cubin = assemble(ptx, SM_90)
    sass = disassemble(cubin)
    assert sass.stack_bytes > 0 and spills_halves(usual) == is_at_risk
    assert not spills_halves(cubin)
    assert (sass.instructions != disassemble(usual).instructions) == is_at_risk
    assert "BPT" not in sass.opcodes  # Unoptimised code checks its stack, and is far slower.


def test_no_sum_of_packed_integers_is_left_to_ptxas():
    body = """%v = load <2 x i16>, ptr %p
  %sum = add <2 x i16> %v, <i16 1, i16 2>
  %y = bitcast <2 x i16> %sum to float"""
    ptx = to_ptx(kernel(body), SM_90)
    assert ptx.count("add.s16 ") == 2
    assert not [each for each in disassemble(assemble(ptx, SM_90)).instructions if "16x2" in each]

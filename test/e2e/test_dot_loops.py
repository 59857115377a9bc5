"""Loops of dots that are written by hand, and that tiling makes of no model."""

import re
from functools import cache

import pytest
import torch

from torch_mlc.compiler import compile_plan, ir_at, parse
from torch_mlc.errors import CompileError
from torch_mlc.ir.context import mlir_context
from torch_mlc.runtime.executable import Executable
from torch_mlc.targets.description import find_target

pytestmark = pytest.mark.usually_on("sim")

SOURCE = """
func.func @main(%x: tensor<ROWSx320xbf16>, %w: tensor<320x64xbf16>) -> tensor<ROWSx64xf32> {
  %zeros = arith.constant dense<0.0> : tensor<ROWSx64xf32>
  %sum = linalg.matmul ins(%x, %w : tensor<ROWSx320xbf16>, tensor<320x64xbf16>)
                       outs(%zeros : tensor<ROWSx64xf32>) -> tensor<ROWSx64xf32>
  return %sum : tensor<ROWSx64xf32>
}
"""
# The rows, and the schedule. With more tiles than SMs, a block takes one after another.
SCHEDULES = {
    "wgmma": (128, '"wgmma", [64, 64, 64], 4, 1, 2, 1'),
    "teams": (64 * 270, '"wgmma", [64, 64, 64], 4, 2, 2, 2'),
    "mma": (128, '"mma", [64, 64, 64], 4, 1, 2, 1'),
}


def dot(left, right, sums, attributes=""):
    sizes = f"{attributes}operandSegmentSizes = array<i32: 1, 1, 1>"
    return f'"mlc.dot"({left}, {right}, {sums}) {{{sizes}}} : (!half, !half, !sum) -> !sum'


CONSUMER = 'role = "consumer", '
# Each has `%x` and `%w` as boxes, `%plain` as a load of `%x`, and carries `%a` and `%b`. The result
# is `%a` less `%b`, and here is what that gives for `x` and `w`.
LOOPS = {
    "two_sums": (
        f"""%abs = math.absf %plain : !half
        %p = {dot("%x", "%w", "%a")}
        %q = {dot("%abs", "%w", "%b")}""",
        lambda x, w: (x - x.abs()) @ w,
    ),
    "one_sum": (
        f"""%abs = math.absf %plain : !half
        %first = {dot("%x", "%w", "%a")}
        %p = {dot("%abs", "%w", "%first")}
        %q = arith.negf %b : !sum""",
        lambda x, w: (x + x.abs()) @ w,
    ),
    "each_step_apart": (
        f"""%part = {dot("%x", "%w", "%zeros")}
        %square = arith.mulf %part, %part : !sum
        %p = arith.addf %a, %square : !sum
        %q = {dot("%x", "%w", "%b")}""",
        lambda x, w: sum(map(torch.square, map(torch.mm, x.split(64, 1), w.split(64)))) - x @ w,
    ),
    "sums_that_swap": (
        f"""%p = {dot("%x", "%w", "%b")}
        %q = arith.addf %a, %zeros : !sum""",
        lambda x, w: x @ (w * torch.tensor([1, -1, 1, -1, 1]).repeat_interleave(64)[:, None]),
    ),
    "in_registers": (
        f"""%abs = math.absf %plain : !half
        %p = {dot("%abs", "%w", "%a", CONSUMER)}
        %q = arith.negf %b : !sum""",
        lambda x, w: x.abs() @ w,
    ),
    "both_roles_and_stages": (
        f"""%abs = math.absf %plain : !half
        %p = {dot("%x", "%w", "%a", 'role = "producer", ')}
        %q = {dot("%abs", "%w", "%b", CONSUMER + "stage = 1, ")}""",
        lambda x, w: (x - x.abs()) @ w,
    ),
}


@cache
def tiled(name, rows, schedule):
    fused = ir_at(SOURCE.replace("ROWS", str(rows)), find_target(name), "fused")
    with mlir_context():
        text = parse(fused).operation.get_asm(use_local_scope=True)
        text = re.sub(r"(?<=#mlc.dot_schedule<)[^>]*", schedule, text)
        text = ir_at(text, find_target(name), "tiled")
        return parse(text).operation.get_asm(use_local_scope=True)


def program(name, rows, schedule, step):
    """The matmul's program, with another loop."""
    text = tiled(name, rows, schedule)
    loop = re.search(r"(%\w+) = (scf.for (%\w+) .*) iter_args.*\n(.*)\n(.*)\n.*\n.*\n *}", text)
    result, header, position, *boxes = loop.groups()
    x, w = (box.split(" = ", 1)[1] for box in boxes)
    block = re.search(r'(%\w+) = "mlc.block_id"', text)[1]
    new = f"""%zeros = arith.constant dense<0.0> : !sum
    %both:2 = {header} iter_args(%a = %zeros, %b = %zeros) -> (!sum, !sum) {{
      %x = {x}
      %w = {w}
      %plain = "mlc.load"(%arg0, {block}, {position}) {{
        alignment = 16, guards = affine_map<(i, j)[n, k] -> ()>,
        offset = affine_map<(i, j)[n, k] -> (n * 20480 + i * 320 + k * 64 + j)>,
        operandSegmentSizes = array<i32: 1, 0, 2>
      }} : (memref<{rows * 320}xbf16>, index, index) -> !half
      {step}
      scf.yield %p, %q : !sum, !sum
    }}
    {result} = arith.subf %both#0, %both#1 : !sum"""
    return "!half = tensor<64x64xbf16>\n!sum = tensor<64x64xf32>\n" + text.replace(loop[0], new)


def assert_exact(target, rows, schedule, step, expected):
    if target.name == "cpu" or (
        target.name == "cuda" and torch.cuda.get_device_capability()[0] != 9
    ):
        pytest.skip("these schedules are for Hopper")
    name = "sim" if target.name == "sim" else "sm_90"
    plan = compile_plan(program(name, rows, schedule, step), find_target(name))
    x, w = (target.randint(-1, 2, *size, dtype=torch.bfloat16) for size in ((rows, 320), (320, 64)))
    (result,) = Executable(plan, x.device)([x, w])
    assert torch.equal(result.cpu().double(), expected(x.cpu().double(), w.cpu().double()))


def loop_case(loop, schedule):
    """Teams need many tiles, which take long to simulate."""
    is_slow = schedule == "teams" and loop != "each_step_apart"
    return pytest.param(loop, schedule, marks=[pytest.mark.usually_on()] * is_slow)


@pytest.mark.parametrize(("loop", "schedule"), [loop_case(a, b) for a in LOOPS for b in SCHEDULES])
def test_a_loop(target, loop, schedule):
    assert_exact(target, *SCHEDULES[schedule], *LOOPS[loop])


@pytest.mark.parametrize("first", ["", CONSUMER], ids=["producer", "consumer"])
def test_a_chain_whose_left_operand_changes(target, first):
    step = f"""%part = {dot("%plain", "%w", "%zeros", first)}
    %rounded = arith.truncf %part : !sum to !half
    %p = {dot("%rounded", "%w", "%a", "stage = 1, ")}
    %q = arith.negf %b : !sum"""

    def expected(x, w):
        return sum(a @ b @ b for a, b in zip(x.split(64, 1), w.split(64), strict=True))

    assert_exact(target, *SCHEDULES["wgmma"], step, expected)


ROUNDED = f"%q = {dot('%x', '%w', '%b')}\n%rounded = arith.truncf %q : !sum to !half\n"

SIDE_BY_SIDE = """%none = arith.constant dense<0.0> : tensor<64x128xf32>
%two = "mlc.dot"(%x, %w, %w, %none) {operandSegmentSizes = array<i32: 1, 2, 1>}
  : (!half, !half, !half, tensor<64x128xf32>) -> tensor<64x128xf32>
"""


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (ROUNDED + SIDE_BY_SIDE + "%p = " + dot("%rounded", "%w", "%a"), "each has one 'rhs'"),
        (ROUNDED + "%p = " + dot("%x", "%rounded", "%a"), "must come from memory"),
        (ROUNDED + "%p = " + dot("%rounded", "%w", "%a", 'role = "producer", '), "does not have"),
        (ROUNDED + "%p = " + dot("%x", "%w", "%a", CONSUMER), "only the producer can load a box"),
        (ROUNDED + "%p = " + dot("%x", "%w", "%a", "role = 1, "), "expects the role"),
        (ROUNDED + "%p = " + dot("%x", "%w", "%a", "stage = 1, "), "stage 1 must be held"),
        (
            f"%q = {dot('%plain', '%w', '%b', CONSUMER)}\n%p = {dot('%x', '%w', '%q')}",
            "cannot add to another's",
        ),
    ],
)
def test_a_loop_that_cannot_be_pipelined(step, message):
    with pytest.raises(CompileError, match=message):
        compile_plan(program("sim", *SCHEDULES["wgmma"], step), find_target("sim"))


def test_the_rings_of_all_dots_must_fit():
    text = program("sim", 128, '"wgmma", [64, 64, 64], 4, 1, 12, 1', LOOPS["two_sums"][0])
    with pytest.raises(CompileError, match="the rings need 294912 bytes of shared memory"):
        compile_plan(text, find_target("sim"))

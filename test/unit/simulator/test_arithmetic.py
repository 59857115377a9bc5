"""The simulator's arithmetic against MLIR's constant folder, which is LLVM's APInt and APFloat."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from handwritten import element_of, run
from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from torch_mlc.simulator.numbers import BFLOAT16

FLOATS = [np.dtype("f2"), BFLOAT16, np.dtype("f4"), np.dtype("f8")]
INTEGERS = [np.dtype("i1"), np.dtype("i4"), np.dtype("i8")]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def samples(dtype):
    if dtype.kind == "i":
        limits = np.iinfo(dtype)
        return np.array([0, 1, -1, 2, 7, -7, 100, limits.min, limits.max], dtype)
    special = [0.0, -0.0, 0.5, -2.5, 1e-7, 1e-40, 6e4, math.inf, -math.inf, math.nan]
    return np.array([*special, *np.random.default_rng(0).normal(size=6) * 9]).astype(dtype)


def pairs(dtype):
    return np.array(list(itertools.product(samples(dtype), repeat=2)), dtype).T.copy()


def evaluate(expression, operands, result, *, fold=False):
    """`expression` uses the vectors `%x0`, `%x1`, ... of type `!in`, and gives an `!out`."""
    count, is_bool = len(operands[0]), result == np.bool_
    source, stored = (f"vector<{count}x{element_of(d)}>" for d in (operands[0].dtype, result))
    out = f"vector<{count}xi1>" if is_bool else stored
    lines = [
        f'%x{i} = arith.constant dense<"0x{operand.tobytes().hex()}"> : {source}'
        for i, operand in enumerate(operands)
    ]
    lines.append("%r = " + expression.replace("!in", source).replace("!out", out))
    if fold:
        with ir.Context():
            body = "\n".join(lines)
            module = ir.Module.parse(f"func.func @f() -> {out} {{ {body}\n return %r : {out} }}")
            PassManager.parse("builtin.module(canonicalize)").run(module.operation)
            constant, _ = module.body.operations[0].regions[0].blocks[0].operations
            lines = [f"%r = arith.constant {constant.attributes['value']}"]
    lines += [f"%w = arith.extui %r : {out} to {stored}"] * is_bool
    memref = f"memref<4096x{element_of(result)}>"
    lines.append(f"vector.store {'%w' if is_bool else '%r'}, %m0[%c0] : {memref}, {stored}")
    return run("\n".join(lines), np.zeros(count, result), threads=1)


def assert_as_folded(expression, operands, result):
    ours, folded = (evaluate(expression, operands, result, fold=fold) for fold in (False, True))
    assert [repr(x) for x in ours.tolist()] == [repr(x) for x in folded.tolist()], expression


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_ops(dtype):
    left, right = operands = pairs(dtype)
    for name in ("addi", "subi", "muli", "andi", "ori", "xori", "maxsi", "minsi", "maxui", "minui"):
        assert_as_folded(f"arith.{name} %x0, %x1 : !in", operands, dtype)
    divisible = operands[:, (right != 0) & (operands != np.iinfo(dtype).min).all(axis=0)]
    for name in ("divsi", "divui", "floordivsi", "ceildivsi", "ceildivui", "remsi", "remui"):
        assert_as_folded(f"arith.{name} %x0, %x1 : !in", divisible, dtype)
    for name in ("shli", "shrsi", "shrui"):
        assert_as_folded(f"arith.{name} %x0, %x1 : !in", [left, right & 7], dtype)
    for name in ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"):
        assert_as_folded(f"arith.cmpi {name}, %x0, %x1 : !in", operands, np.bool_)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_ops(dtype):
    for name in ("add", "sub", "mul", "div", "rem", "maximum", "minimum", "maxnum", "minnum"):
        assert_as_folded(f"arith.{name}f %x0, %x1 : !in", pairs(dtype), dtype)
    relations = [a + b for a in "ou" for b in ("eq", "gt", "ge", "lt", "le", "ne")]
    for name in (*relations, "ord", "uno"):
        ours = evaluate(f"arith.cmpf {name}, %x0, %x1 : !in", pairs(dtype), np.bool_)
        left, right = pairs(dtype).astype(float)
        unordered = np.isnan(left) | np.isnan(right)
        holds = getattr(left, f"__{name[1:]}__")(right) if name in relations else name == "ord"
        assert ours.tolist() == np.where(unordered, name[0] == "u", holds).tolist(), name


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_rounding_to_whole_numbers(dtype):
    for name in ("ceil", "floor", "round", "roundeven", "trunc"):
        assert_as_folded(f"math.{name} %x0 : !in", [samples(dtype)], dtype)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_integers_round_once(dtype):
    near_ties = [2**60 + 2**bit + n for bit in (36, 52) for n in (-1, 0, 1)]
    values = np.array([*samples(np.dtype("i8")), 257, 2049, *near_ties])
    for name in ("sitofp", "uitofp"):
        assert_as_folded(f"arith.{name} %x0 : !in to !out", [values], dtype)


@pytest.mark.parametrize(("dtype", "unit"), [(FLOATS[0], 2**-10), (BFLOAT16, 2**-7)], ids=str)
def test_doubles_round_once(dtype, unit):
    values = 1 + unit / 2 + np.array([-(2.0**-40), 0, 2.0**-40, unit, 1e300])
    ours = evaluate("arith.truncf %x0 : !in to !out", [values], dtype)
    assert ours.astype(float).tolist() == [1, 1, 1 + unit, 1 + 2 * unit, math.inf]


def test_casts_to_integers_saturate():
    values = np.array([-1.9, 1.9, 1e30, -1e30, math.inf, math.nan], "f4")
    ours = evaluate("arith.fptosi %x0 : !in to !out", [values], np.int64)
    assert ours.tolist() == [-1, 1, 2**63 - 1, -(2**63), 2**63 - 1, 0]


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_fma_gives_the_exact_error_of_a_product(dtype):
    left, right = np.random.default_rng(0).normal(size=(2, 50)).astype(dtype)
    ours = evaluate("math.fma %x0, %x1, %x2 : !in", [left, right, -(left * right)], dtype)
    triples = zip(left.tolist(), right.tolist(), (left * right).tolist(), strict=True)
    assert ours.tolist() == [Fraction(a) * Fraction(b) - Fraction(c) for a, b, c in triples]


def test_fma_rounds_once():
    left, tiny = np.array([1 + 2**-12], "f4"), np.array([2**-100], "f4")
    ours = evaluate("math.fma %x0, %x0, %x1 : !in", [left, tiny], np.float32)
    assert ours.tolist() == [1 + 2**-11 + 2**-23]


def test_undefined_results_are_not_convenient_ones():
    one, wide, zero = (np.array([n], "i4") for n in (1, 32, 0))
    assert evaluate("arith.shli %x0, %x1 : !in", [one, wide], np.int32)[0] not in (0, 1)
    assert evaluate("arith.divsi %x0, %x1 : !in", [one, zero], np.int32)[0] not in (0, 1, -1)


@pytest.mark.parametrize(
    ("op", "function", "error"),
    [
        ("math.tanh %x : f32", np.tanh, 2**-24),
        ("math.exp %x : f32", np.exp, 2**-24),
        ("math.exp %x fastmath<afn> : f32", np.exp, 2**-20),
        ("nvvm.ex2 %x : f32", np.exp2, 2**-21),
        ("nvvm.rcp.approx.ftz.f %x : f32", np.reciprocal, 2**-22),
        ('llvm.inline_asm "tanh.approx.f32 $0, $1;", "=f,f" %x : (f32) -> f32', np.tanh, 2**-11),
    ],
)
def test_approximations_are_about_as_coarse_as_the_hardware_may_be(op, function, error):
    values = np.linspace(0.01, 5, 1024, dtype="f4")
    body = f"""
        %x = memref.load %m0[%t] : memref<4096xf32>
        %y = {op}
        memref.store %y, %m0[%t] : memref<4096xf32>"""
    worst = np.abs(run(body, values.copy(), threads=1024) / function(values.astype("f8")) - 1).max()
    assert error / 4 < worst <= error

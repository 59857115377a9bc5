"""Every bit of a constant survives MLIR, LLVM 24's printer, the rewrite and LLVM 22's parser."""

import itertools
import random
import re
import struct

import llvmlite.binding as llvm
import pytest
from torch_mlir import ir
from torch_mlir.dialects.llvm import translate_module_to_llvmir

from torch_mlc.errors import CompileError
from torch_mlc.targets.float_literals import rewrite_float_literals

# MLIR's name, LLVM's name, width, fraction bits.
TYPES = [("f16", "half", 16, 10), ("bf16", "bfloat", 16, 7)]
TYPES += [("f32", "float", 32, 23), ("f64", "double", 64, 52)]

# In each, {0} and {1} are used once, in that order.
FUNCTION = """
llvm.func @f{n}(%x: {t}, %flag: i1, %v: vector<2x{t}>) {{
  %a = llvm.mlir.constant({0} : {t}) : {t}
  %b = llvm.mlir.constant({1} : {t}) : {t}
  {body}
  llvm.return
}}"""
USES = {
    "binary": "%r = llvm.fmul %x, %a : {t}\n %s = llvm.fsub %b, %x : {t}",
    "compare": '%r = llvm.fcmp "olt" %x, %a : {t}\n %s = llvm.fcmp "olt" %b, %x : {t}',
    "select": "%r = llvm.select %flag, %a, %b : i1, {t}",
    "call": "%r = llvm.call @float(%a, %b) : ({t}, {t}) -> f64",
    "phi": """llvm.cond_br %flag, ^left, ^right
              ^left: llvm.br ^join(%b : {t})
              ^right: llvm.br ^join(%a : {t})
              ^join(%r: {t}):""",
    "vector": """%c = llvm.mlir.constant(dense<[{0}, {1}]> : vector<2x{t}>) : vector<2x{t}>
                 %r = llvm.fadd %v, %c : vector<2x{t}>""",
    "splat": """%c = llvm.mlir.constant(dense<{0}> : vector<2x{t}>) : vector<2x{t}>
                %d = llvm.mlir.constant(dense<{1}> : vector<2x{t}>) : vector<2x{t}>
                %r = llvm.fadd %v, %c : vector<2x{t}>
                %s = llvm.fadd %v, %d : vector<2x{t}>""",
}


def patterns(width, fraction_bits):
    generator = random.Random(width + fraction_bits)
    sign, one = 1 << (width - 1), 1 << fraction_bits
    infinity, quiet = sign - one, one >> 1
    edges = [1, one - 1, one, infinity - 1, infinity]
    edges += [infinity | payload for payload in (1, quiet, quiet | 1, one - 1)]
    found = [*edges, *(sign | bits for bits in edges), sign]
    found += [generator.randrange(1, 2 * sign) for _ in range(100)]
    if width > 16:  # Random wide patterns print in hex; short decimals print as decimals.
        for _ in range(100):
            value = float(f"{generator.randrange(1, 10**6)}e{generator.randrange(-44, 32)}")
            found.append(
                int.from_bytes(struct.pack("<f" if width == 32 else "<d", value), "little")
            )
    return list(dict.fromkeys(found))


def bits_as_llvm_22_reads_them(literals, llvm_type, width):
    lines = [
        f"@g{n} = global i{width} bitcast ({llvm_type} {literal} to i{width})"
        for n, literal in enumerate(literals)
    ]
    module = llvm.parse_assembly("\n".join(lines))
    return [int(str(variable).split()[-1]) % 2**width for variable in module.global_variables]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(("mlir_type", "llvm_type", "width", "fraction_bits"), TYPES)
def test_constants_keep_their_bits(mlir_type, llvm_type, width, fraction_bits, use):
    values = patterns(width, fraction_bits)
    pairs = list(itertools.pairwise(values))
    source = f"llvm.func @float({mlir_type}, {mlir_type}) -> f64"
    for n, pair in enumerate(pairs):
        spelled = [f"0x{bits:0{width // 4}X}" for bits in pair]
        body = USES[use].format(*spelled, t=mlir_type)
        source += FUNCTION.format(*spelled, n=n, t=mlir_type, body=body)
    with ir.Context():
        text = rewrite_float_literals(translate_module_to_llvmir(ir.Module.parse(source).operation))

    llvm.parse_assembly(text).verify()
    literals = re.findall(r"\b0x[HR]?[0-9A-F]+", text)
    found = bits_as_llvm_22_reads_them(literals, llvm_type, width)
    assert found == [bits for pair in pairs for bits in pair]


def test_decimals_are_rounded_once():
    # By way of a double, this rounds up to 0x15AE43FE.
    literal = rewrite_float_literals("float 7.038531e-26").split()[1]
    assert bits_as_llvm_22_reads_them([literal], "float", 32) == [0x15AE43FD]


def test_each_literal_takes_its_own_type():
    text = rewrite_float_literals("call double @f(half 0.000000e+00, float -inf, bfloat 1.0)")
    assert text == "call double @f(half 0xH0000, float 0xFFF0000000000000, bfloat 0xR3F80)"


def test_names_strings_and_comments_are_kept():
    text = '%x.1.5 = call float asm "mul.f32 $0, $1, 0.3;", "=f,f"(float %a-inf) ; float 0.3'
    assert rewrite_float_literals(text) == text


def test_other_float_types_are_refused():
    with pytest.raises(CompileError, match="'fp128' are not supported"):
        rewrite_float_literals("fadd fp128 %x, 1.000000e+00")

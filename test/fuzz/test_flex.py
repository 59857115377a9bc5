"""The fuzzer's `flex_attention` means what PyTorch's does, and reaches the attention kernels."""

import random
import re
from dataclasses import replace

import pytest
import torch
from tools.fuzz import flex_call
from tools.fuzz.check import MISMATCH, check
from tools.fuzz.draft import Draft
from tools.fuzz.flex import flex_attention
from tools.fuzz.generator import generate
from tools.fuzz.gradients import Gradients
from tools.fuzz.inputs import values
from tools.fuzz.logits import NEAR_MISSES
from tools.fuzz.program import Freedom, Program, Statement
from torch.fx.experimental.proxy_tensor import make_fx

from torch_mlc import compiler
from torch_mlc.frontend.training import attention
from torch_mlc.frontend.training.logit_bounds import largest_logit
from torch_mlc.plan import Launch

FEATURES = {
    "no score_mod": r"^(?!.*score_mod)",
    "soft cap": r"\d \* torch\.tanh",
    "slopes": r"s - .* \* \(i - j\)",
    "captured bias": r"s \+ x\d+\[",
    "huge offset": r"s \+ (-4096|16384)",
    "-inf": r"-torch\.inf",
    "near miss": r"s\.tanh\(\)",
    "causal mask": r"mask_mod.*i \+ 0 >= j",
    "window": r"mask_mod.*i - j < \d",
    "documents": r"mask_mod.*\[b, i\] ==",
    "rows that see nothing": r"mask_mod.*i > 2",
    "create_block_mask": r"finds_blocks",
    "scale": r"scale=",
    "LSE": r"then=",
}


def test_each_feature_is_drawn():
    lines, groups = [], set()
    for seed in range(100):
        draft = Draft(random.Random(seed), is_trained=True)
        with draft.attempt():
            flex_attention(draft)
            lines.append(draft.body[-1].expression)
            query, key, *_ = draft.body[-1].operands
            groups.add(draft[query].shape[1] // draft[key].shape[1])
    assert not [
        name for name, text in FEATURES.items() if not any(map(re.compile(text).search, lines))
    ]
    assert groups == {1, 2, 4}


@pytest.mark.parametrize(
    ("kind", "seed", "chains"), [("flex", 9, 0), ("trained-flex", 9, 2)], ids=str
)
def test_a_drawn_program_reaches_the_attention_kernels(monkeypatch, kind, seed, chains):
    def noted(*arguments):
        plan = compile_plan(*arguments)
        names.extend(step.kernel.name for step in plan.steps if isinstance(step, Launch))
        return plan

    names, compile_plan = [], compiler.compile_plan
    monkeypatch.setattr(compiler, "compile_plan", noted)
    program, references = generate(seed, kind=kind)
    assert "mask_mod" in str(program) and "attention" not in str(program)
    # The workers would compile it out of our sight.
    assert check(replace(program, through_dynamo=False), references["cpu"], "sim") is None
    assert any(name.startswith("attention") for name in names)
    assert sum(name.startswith("chained_matmul") for name in names) == chains


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_reference_has_the_results_and_gradients_of_eagers_op():
    def run(function, *rest):
        q, k, v, bias = leaves = [
            values(shape, torch.float64, seed).requires_grad_()
            for seed, shape in enumerate([(2, 4, 9, 8), (2, 2, 7, 8), (2, 2, 7, 8), (4, 7)])
        ]
        score_mod, mask_mod = lambda s, b, h, i, j: s + bias[h, j], lambda b, h, i, j: i > j + b
        result, lse = function(q, k, v, score_mod, mask_mod, 0.3, *rest)
        loss = result.sin().sum() + lse.clamp(min=-9).square().sum()
        return result, lse, torch.autograd.grad(loss, leaves)

    with flex_call.with_gradients_on_a_cpu(), torch.enable_grad():
        torch.testing.assert_close(run(flex_call.written_out), run(flex_call.by_pytorch, False))


@pytest.mark.parametrize(("inside", "outside"), NEAR_MISSES, ids=range(len(NEAR_MISSES)))
def test_near_misses_lie_on_either_side_of_the_bound(inside, outside):
    def bound(text):
        function = eval(f"lambda s, shown: {text.format(s='s', shown='shown')}")
        graph = make_fx(function)(torch.ones(2), torch.ones(2).bool()).graph
        return largest_logit(graph.output_node().args[0], {})

    assert bound(inside) <= attention._MAX_LOGIT < bound(outside)


def test_a_bound_that_is_too_generous_is_found(monkeypatch):
    logit = NEAR_MISSES[2][1].format(s="s", shown="(i > 2)")
    line = Statement("v0", f"flex(x0, x1, x2, lambda s, b, h, i, j: {logit})", Freedom.WEIGHTS)
    inputs = [Statement(f"x{n}", f"values((1, 1, 16, 16), torch.half, seed={n})") for n in range(3)]
    program = Program(tuple(inputs), (line,), ("v0",), differentiated=("v0",))
    reference = Gradients(program)
    assert check(program, reference, "sim") is None
    monkeypatch.setattr(attention, "_MAX_LOGIT", 1e30)
    assert check(program, reference, "sim").kind == MISMATCH

"""Generated matmuls and attention take their sizes at run time, under every class's schedule."""

import itertools
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from transformers import BertConfig, BertModel

import torch_mlc
from torch_mlc.jit.shapes.size_classes import SizeClasses
from torch_mlc.plan import Launch, LibraryCall
from torch_mlc.runtime import loaded_plan

HALF = torch.bfloat16


def kernels_of(plan):
    return [step.kernel for step in plan.steps if isinstance(step, Launch)]


def in_turn(turn, kernel, sizes):
    return min(turn, len(kernel.alternatives))


@pytest.fixture
def gpu(target):
    if target.name == "cpu":
        pytest.skip("a CPU has one class of sizes, and no tiled matmuls")
    return target


@pytest.fixture
def check_classes(gpu, variants, monkeypatch):
    """Checks each of the calls under every schedule of every class, and gives their kernels."""

    def check(function, calls, dynamic):
        for call in calls:
            for position, axes in dynamic.items():
                torch._dynamo.mark_dynamic(call[position], axes)
        compiled = gpu.compile(function, generated=True, dynamic=None)
        gpu.check(function, *calls[0], compiled=compiled)
        (variant,) = variants
        assert len(variant.specializations) > 1
        for number, turn in itertools.product(range(len(variant.specializations)), range(3)):
            plan = variant.specializations[number].plan
            if turn and all(len(kernel.alternatives) < turn for kernel in kernels_of(plan)):
                continue
            monkeypatch.setattr(SizeClasses, "nearest", lambda *_, number=number: number)
            monkeypatch.setattr(loaded_plan, "cheapest", partial(in_turn, turn))
            torch.compiler.reset()  # A graph remembers its choices.
            for call in calls:
                gpu.check(function, *call, compiled=compiled)
        return [kernels_of(each.plan) for each in variant.specializations]

    return check


def test_rows(gpu, check_classes, variants):
    weight, bias = gpu.randn(320, 264, dtype=HALF), gpu.randn(320, dtype=HALF)

    def function(x, weight, bias):
        return F.gelu(F.linear(x, weight, bias))

    calls = [[gpu.randn(*shape, 264, dtype=HALF), weight, bias] for shape in ((2, 3), (3, 91))]
    classes = check_classes(function, calls, {0: (0, 1)})
    assert "#mlc.tensor_map<0 : i64, [264, #map" in variants[0].specializations[0].ir("gpu")
    # A block of the last stays on its SM, and may find that no tile is left for it.
    assert [kernel.blocks.constant is None for (kernel,) in classes][::2] == [True, False]


def test_a_few_more_rows_than_fill_the_gpu_take_other_tiles():
    examples = torch.empty(1024, 768, dtype=HALF), torch.empty(3072, 768, dtype=HALF)
    shapes = {0: Dim("rows")}, None
    compiled = torch_mlc.compile(F.linear, examples, dynamic_shapes=shapes, target="sim")
    (kernel,) = kernels_of(compiled.inference.plan)
    assert loaded_plan.cheapest(kernel, [1024]) != loaded_plan.cheapest(kernel, [1100])


def test_columns_and_depth(gpu, check_classes):
    def function(x, y):
        return (x @ x.t()).relu(), x.t() @ y

    calls = [[gpu.randn(n, 64, dtype=HALF), gpu.randn(n, 32, dtype=HALF)] for n in (5, 150)]
    for kernels in check_classes(function, calls, {0: 0, 1: 0}):
        assert sum(kernel.name.startswith("matmul") for kernel in kernels) == 2


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention(gpu, check_classes, is_causal):
    def function(x, mask):
        q, k, v = x.unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        mask = None if is_causal else mask[:, None, None]
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal).transpose(1, 2)

    def call(batch, length):
        shown = torch.arange(length) <= torch.randint(0, length, (batch, 1))
        return [gpu.randn(batch, length, 384, dtype=HALF), shown.to(gpu.device)]

    for kernels in check_classes(function, [call(2, 7), call(3, 141)], {0: (0, 1), 1: (0, 1)}):
        # Before it, a large class finds the span of its keys.
        assert "attention" in (kernel.name.split("_")[0] for kernel in kernels[:2])


def test_decoding_against_a_growing_cache(gpu, check_classes):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    def call(length):
        return [gpu.randn(1, *shape, 64, dtype=HALF) for shape in ((4, 1), *[(2, length)] * 2)]

    classes = check_classes(function, [call(3), call(333)], {1: 2, 2: 2})
    assert [len(kernels) for kernels in classes][-1] == 2


@pytest.mark.usually_on("cpu")
def test_bert_over_fifty_shapes_compiles_at_most_three_times(target, variants):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    config = BertConfig(vocab_size=99, num_hidden_layers=1, **sizes)
    model = target.module(BertModel(config), torch.float32 if target.name == "cpu" else HALF)
    compiled = target.compile(model, dynamic=None)
    # The simulator takes a second for each call.
    count, longest = (5, 40) if target.name == "sim" else (50, 512)
    shapes = [(batch, length) for batch in range(2, 7) for length in range(2, longest + 1)]
    for shape in random.Random(0).sample(shapes, count):
        target.check(model, target.randint(0, 99, *shape), compiled=compiled)
    assert len(variants) <= 3
    steps = variants[-1].specializations[0].plan.steps
    assert target.name == "cpu" or not any(isinstance(step, LibraryCall) for step in steps)

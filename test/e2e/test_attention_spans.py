"""Attention skips the keys that a mask of data hides at either end."""

import math

import pytest
import torch
import torch.nn.functional as F

import torch_mlc

pytestmark = pytest.mark.usually_on("sim")

KEYS, LEAST = 384, torch.finfo(torch.bfloat16).min
sdpa = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def small_card(set_processors):
    """On which small problems are worth their spans, and blocks are persistent."""
    set_processors(1)


def operands(target, rows, heads=8, batch=2):
    return [target.randn(batch, heads, n, 16, dtype=torch.bfloat16) for n in (rows, KEYS, KEYS)]


def between(target, *ends):
    keys = target.tensor([*range(KEYS)])
    return torch.stack([(keys >= first) & (keys < stop) for first, stop in ends])[:, None, None]


def compiled_with_spans(target, function, *arguments, **options):
    options |= target.options | {"library_calls": False}
    compiled = torch_mlc.compile(function, arguments, **options)
    target.check(function, *arguments, compiled=compiled)
    assert target.name == "cpu" or "mlc.load_index" in compiled.ir("tiled")
    return compiled


def added(q, k, v, visible):
    return (q @ k.mT / 4 + (~visible).to(q.dtype) * LEAST).softmax(-1) @ v


def filled(q, k, v, visible):
    return (q @ k.mT / 4).masked_fill(~visible, -math.inf).softmax(-1) @ v


@pytest.mark.parametrize("function", [sdpa, added, filled], ids=["bools", "added", "filled"])
def test_padding_is_not_read(target, function):
    q, k, v = operands(target, 20)
    visible = between(target, (0, 100), (270, KEYS))
    compiled = compiled_with_spans(target, function, q, k, v, visible)
    expected = compiled(q, k, v, visible)
    v[0, :, 128:] = v[1, :, :256] = math.nan
    assert target.name == "cpu" or torch.equal(compiled(q, k, v, visible), expected)
    v.nan_to_num_()
    for ends in [(0, 0), (0, KEYS)], [(127, 129), (383, KEYS)]:
        target.check(function, q, k, v, between(target, *ends), compiled=compiled)


@pytest.mark.parametrize("hidden", [-math.inf, LEAST], ids=str)
def test_each_group_of_rows_has_its_span(target, hidden):
    q, k, v = operands(target, 300, batch=1)
    documents = target.tensor([*range(KEYS)]) // 150
    bias = target.randn(300, KEYS, dtype=q.dtype).masked_fill(
        documents[:300, None] != documents, hidden
    )
    compiled = compiled_with_spans(target, sdpa, q, k, v, bias)
    expected = compiled(q, k, v, bias)
    v[:, :, 256:] = math.nan
    found = compiled(q, k, v, bias)
    assert target.name == "cpu" or torch.equal(found[:, :, :128], expected[:, :, :128])


def test_the_least_float_counts_in_a_row_that_sees_nothing_else(target):
    def function(q, k, v, visible):
        rows, keys = (torch.arange(x.shape[2], device=x.device) for x in (q, k))
        scores = (q @ k.mT / 4).masked_fill(~visible, LEAST)
        return scores.masked_fill(keys > rows[:, None] + 200, -math.inf).softmax(-1) @ v

    visible = between(target, (300, KEYS))
    compiled_with_spans(target, function, *operands(target, 40, 16, 1), visible)


def test_the_least_float_counts_beside_other_data(target):
    def function(q, k, v, visible, gain):
        scores = (q @ k.mT / 4).minimum(gain).masked_fill(~visible, LEAST)
        return scores.softmax(-1) @ v

    visible = between(target, (0, 100))
    gain = torch.where(visible, -math.inf, 9).bfloat16()
    compiled_with_spans(target, function, *operands(target, 20, 16, 1), visible, gain)


def test_layers_share_their_spans(target):
    def function(q, k, v, visible):
        return sdpa(sdpa(sdpa(q, k, v, visible), k, v, visible), k, v, visible)

    arguments = *operands(target, 20, 2, 1), between(target, (10, 200))
    compiled = compiled_with_spans(target, function, *arguments)
    assert target.name == "cpu" or len(compiled.inference.plan.steps) == 4
    alone = torch_mlc.compile(sdpa, arguments, **target.options, library_calls=False)
    assert "mlc.load_index" not in alone.ir("tiled")


def test_lengths_that_change(target):
    def function(q, k, v, visible):
        return sdpa(q, k, v, visible)

    compiled = torch.compile(function, backend="mlc", options=target.options, dynamic=True)
    for rows, keys in (30, KEYS), (130, 300):
        q, k, v = operands(target, rows, 4, 3)
        visible = between(target, (0, 100), (270, KEYS), (0, KEYS))[..., :keys]
        target.check(function, q, k[:, :, :keys], v[:, :, :keys], visible, compiled=compiled)

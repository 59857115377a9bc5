"""A large linear layer that only feeds a cross entropy never holds all its logits."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from tools.accuracy import compare_runs
from torch.utils.checkpoint import checkpoint

from torch_mlc.frontend.training import linear_loss

pytestmark = pytest.mark.usually_on("cpu")

ROWS, WIDTH, CLASSES = 450, 24, 131
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(linear_loss, "_MIN_BYTES", 0)


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def plain(x, w, b, labels):
    return F.cross_entropy(wide(F.linear(x, w)), labels)


def with_a_bias_and_a_batch(x, w, b, labels):
    return F.cross_entropy(F.linear(x.view(3, -1, WIDTH), w, b).view(-1, CLASSES), labels) * 0.3


def summed_and_weighted(x, w, b, labels):
    logits = wide(x @ w.T.contiguous())
    return F.cross_entropy(logits, labels, wide(b.detach().abs()), reduction="sum") / 7


def with_the_loss_alone_in_f32(x, w, b, labels):
    return F.nll_loss(wide(F.linear(x, w).log_softmax(-1)), labels)


def with_a_frozen_weight(x, w, b, labels):
    return plain(x, w.detach(), b, labels)


def with_a_tied_weight(x, w, b, labels):
    return plain(x + w[labels.clamp(min=0).flip(0)], w, b, labels).square()


def gradients(function, x, w, b, labels):
    leaves = [each.detach().requires_grad_() for each in (x, w, b)]
    with torch.enable_grad():
        loss = function(*leaves, labels)
    first = torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)
    return loss.detach(), first, torch.autograd.grad(loss, leaves, -loss, materialize_grads=True)


def operands(target, dtype=torch.float32):
    labels = target.randint(-20, CLASSES, ROWS)
    x, w, b = (target.randn(*n, dtype=dtype) for n in ((ROWS, WIDTH), (CLASSES, WIDTH), [CLASSES]))
    return x, w / 4, b, labels.where(labels >= 0, -100)


def check(target, function, arguments):
    __tracebackhide__ = True
    runs = partial(gradients, target.compile(function)), partial(gradients, function)
    assert not compare_runs(*runs, arguments)


def holds_the_logits(plans):
    specs = (spec for plan in plans for step in plan.steps for _, spec in step.outputs if spec)
    return any(spec.span.hint >= ROWS * CLASSES for spec in specs)


SPELLINGS = [plain, with_a_bias_and_a_batch, summed_and_weighted]
SPELLINGS += [with_a_frozen_weight, with_a_tied_weight]


@pytest.mark.parametrize(
    "function", [*SPELLINGS, with_the_loss_alone_in_f32], ids=lambda function: function.__name__
)
def test_spellings(target, plans, function):
    check(target, function, operands(target))
    assert not holds_the_logits(plans)


@pytest.mark.parametrize("function", SPELLINGS, ids=lambda function: function.__name__)
def test_a_library_chunks_bf16_only_with_a_frozen_weight(host, plans, function):
    check(host, function, operands(host, BF16))
    assert holds_the_logits(plans) == (function is not with_a_frozen_weight)


@pytest.mark.usually_on("sim")
@pytest.mark.parametrize(
    "function", [*SPELLINGS, with_the_loss_alone_in_f32], ids=lambda function: function.__name__
)
def test_generated_matmuls_chunk_bf16(target, plans, function):
    check(target, function, operands(target, BF16))
    assert target.name == "cpu" or not holds_the_logits(plans)


@pytest.mark.usually_on("sim")
def test_under_autocast(target, plans):
    def function(*operands):
        with torch.autocast(operands[0].device.type, BF16):
            return with_a_bias_and_a_batch(*operands)

    # The reference in float64 ignores autocast, so these are already rounded.
    *leaves, labels = operands(target, BF16)
    check(target, function, (*(leaf.float() for leaf in leaves), labels))
    assert target.name == "cpu" or not holds_the_logits(plans)


@pytest.mark.usually_on("sim")
@pytest.mark.parametrize(("dtype", "is_chunked"), [(torch.float32, True), (BF16, False)], ids=str)
def test_the_sum_in_f32_must_be_smaller_than_the_logits(target, plans, dtype, is_chunked):
    x, w, b, labels = operands(target, dtype)
    check(target, plain, (x.repeat(1, 5), w.repeat(1, 5) / 4, b, labels))
    assert holds_the_logits(plans) != is_chunked


def test_a_whole_bf16_log_softmax_is_rounded_once(host):
    """Eager's on a CPU is not, so its loss is no measure for ours."""
    x, w, _, labels = arguments = operands(host, BF16)
    # Sums of these are exact, so the logits do not depend on a matmul's order.
    x.round_()
    w.mul_(8).round_().div_(8)
    function = with_the_loss_alone_in_f32
    ours, eager = (partial(gradients, each) for each in (host.compile(function), function))
    logs = F.linear(x, w).float().log_softmax(-1).to(BF16).float()
    torch.testing.assert_close(ours(*arguments)[0], F.nll_loss(logs, labels))
    assert not compare_runs(lambda *a: ours(*a)[1:], lambda *a: eager(*a)[1:], arguments)


@pytest.mark.usually_on("sim")
def test_with_generated_matmuls(target, plans):
    check(target, with_a_bias_and_a_batch, operands(target))
    assert not holds_the_logits(plans)


@pytest.mark.usually_on("sim")
def test_the_weights_gradient_is_scaled_in_its_last_matmul(target, plans):
    gradients(target.compile(plain, generated=True), *operands(target))
    steps = (step for step in plans[-1].steps if hasattr(step, "kernel"))
    (writer,) = (s for s in steps if any(o.shape == (CLASSES, WIDTH) for _, o in s.outputs))
    assert {"mlc.add_product", "aten.mul"} <= {*writer.torch_ops}


@pytest.mark.usually_on("cuda")
def test_the_weights_gradient_is_held_once(target):
    if target.name != "cuda":
        pytest.skip("it measures a GPU's memory")
    x, w = (target.randn(n, 512) / 4 for n in (1280, 100_000))
    labels = target.randint(0, len(w), len(x))
    arguments, compiled = (x, w, w[0], labels), target.compile(plain, generated=True)
    runs = partial(gradients, compiled), partial(gradients, plain)
    assert not compare_runs(*runs, arguments)
    leaves = [each.detach().requires_grad_() for each in arguments[:3]]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.enable_grad():
        compiled(*leaves, arguments[3]).backward()
    logits = 384 * len(w) * w.itemsize  # A quarter of the rows, in whole tiles.
    assert torch.cuda.max_memory_allocated() - before < w.nbytes + logits + 4 * x.nbytes


def test_where_every_label_is_ignored(target):
    *leaves, labels = operands(target)
    loss, found, _ = gradients(target.compile(plain), *leaves, torch.full_like(labels, -100))
    assert loss.isnan() and not any(each.any() for each in found)


def test_an_ignored_label_may_be_a_class_of_the_padding(target):
    def function(x, w, b, labels):
        return F.cross_entropy(F.linear(x, w, b), labels, ignore_index=CLASSES)

    *leaves, labels = operands(target)
    check(target, function, (*leaves, labels.where(labels >= 0, CLASSES)))


def test_a_label_that_is_no_class_is_refused(host):
    *leaves, labels = operands(host)
    labels[-1] = CLASSES
    with pytest.raises(IndexError):
        gradients(host.compile(plain), *leaves, labels)


class Doubled(torch.autograd.Function):
    """Its gradient hides it."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad.to(torch.float8_e5m2).to(grad)


def logits_used_again(x, w, b, labels):
    logits = F.linear(x, w)
    return F.cross_entropy(logits, labels) + logits.detach().amax(-1).mean()


def with_a_penalty(x, w, b, labels):
    logits = wide(F.linear(x, w))
    return F.cross_entropy(logits, labels) + logits.logsumexp(-1).square().mean()


def smoothed(x, w, b, labels):
    return F.cross_entropy(wide(F.linear(x, w)), labels, label_smoothing=0.1)


def for_each_row(x, w, b, labels):
    return (F.cross_entropy(wide(F.linear(x, w)), labels, reduction="none") * x[:, 0]).sum()


def with_other_rows(x, w, b, labels):
    return F.cross_entropy(F.linear(x, w).view(CLASSES, ROWS), labels[:CLASSES])


def with_a_matrix_for_a_bias(x, w, b, labels):
    return F.cross_entropy(torch.addmm(x[:, :1] * b, x, w.T), labels)


def scaled(x, w, b, labels):
    return F.cross_entropy(torch.addmm(b, x, w.T, alpha=2), labels)


def changed_after_the_softmax(x, w, b, labels):
    return F.nll_loss(Doubled.apply(F.linear(x, w).log_softmax(-1)), labels)


def changed_before_it(x, w, b, labels):
    return F.cross_entropy(Doubled.apply(F.linear(x, w)), labels)


def with_a_rounded_gradient(x, w, b, labels):
    return F.cross_entropy(Rounded.apply(F.linear(x, w)), labels, reduction="sum")


def checkpointed(x, w, b, labels):
    return checkpoint(plain, x, w, b, labels, use_reentrant=False)


NEAR_MISSES = [logits_used_again, with_a_penalty, smoothed, for_each_row, with_other_rows, scaled]
NEAR_MISSES += [with_a_matrix_for_a_bias, changed_after_the_softmax, changed_before_it]
NEAR_MISSES += [with_a_rounded_gradient, checkpointed]


@pytest.mark.parametrize("function", NEAR_MISSES, ids=lambda function: function.__name__)
def test_near_misses(target, plans, function):
    check(target, function, operands(target))
    assert holds_the_logits(plans)


def test_f16_waits_for_the_scale_of_its_loss(target, plans):
    check(target, lambda *x: plain(*x) * 128, operands(target, torch.float16))
    assert holds_the_logits(plans)


@pytest.mark.usually_on("sim")
def test_terms_that_cancel_across_chunks(target, plans):
    """A sum that was rounded to bf16 after each chunk would leave those roundings behind."""
    x, w, b, labels = operands(target, BF16)
    half = ROWS // 2
    x[half:], labels[half:] = -x[:half], labels[:half]
    check(target, plain, (x, torch.zeros_like(w), b, labels))
    assert target.name == "cpu" or not holds_the_logits(plans)

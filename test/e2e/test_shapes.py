"""Sizes and strides that take the code generator through each of its schedules and their tails."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

HALF, SINGLE = torch.bfloat16, torch.float32
on_sim = partial(pytest.param, marks=pytest.mark.usually_on("sim"))
# The dtype changes a GPU's schedule, and not a CPU's.
WIDTHS = [SINGLE, on_sim(HALF)]


def label(value):
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value).split(".")[-1]


@pytest.mark.parametrize("dtype", [SINGLE, HALF, torch.int8], ids=label)
def test_pointwise_sizes(target, dtype):
    sizes = [(), (0,), (1,), (2,), (7,), (128,), (1021,), (1024,), (4100,), (3, 0, 2), (13, 1, 31)]
    tensors = [target.randint(-50, 50, *shape, dtype=dtype) for shape in sizes]
    target.check(lambda tensors: [x * x - 3 for x in tensors], tensors, generated=True)


@pytest.mark.parametrize("width", [1, 5, 24, 64, 131], ids=str)
def test_broadcasts(target, width):
    def function(x, row, column, middle, scalar):
        return x * row + column, row - column, (x + middle) * scalar

    shapes = (3, 9, width), (width,), (9, 1), (3, 1, width), ()
    target.check(function, *(target.randn(*shape) for shape in shapes), generated=True)


def test_operands_of_different_widths(target):
    def function(half, double, byte, flag):
        return torch.where(flag, half * byte, double), half + 1, byte > 3

    arguments = [target.randn(5, 200, dtype=dtype) for dtype in (torch.float16, torch.float64)]
    arguments += [target.randint(0, 2, 5, 200, dtype=dtype) for dtype in (torch.uint8, torch.bool)]
    target.check(function, *arguments, generated=True)


@pytest.mark.parametrize("dtype", WIDTHS, ids=label)
@pytest.mark.parametrize("shape", [(2, 3), (64, 64), (67, 131), (200, 8), (9, 256)], ids=label)
def test_transposes(target, shape, dtype):
    def function(x, y):
        return x.t().contiguous(), y + x.t()

    x, y = target.randn(*shape, dtype=dtype), target.randn(*shape[::-1], dtype=dtype)
    target.check(function, x, y, generated=True)


@pytest.mark.parametrize(
    "order", [(0, 2, 1, 3), (0, 2, 3, 1), (3, 2, 1, 0), (0, 3, 1, 2)], ids=label
)
def test_permutations(target, order):
    def function(tensors):
        return [x.permute(order).contiguous() for x in tensors]

    target.check(function, [target.randn(2, 16, 12, 32), target.randn(3, 5, 7, 11)], generated=True)


def statistics(x, dim):
    return x.sum(dim), x.amax(dim), x.argmin(dim), x.var(dim, correction=0)


ROWS = [(1, 1), (5, 1), (1, 2), (300, 3), (37, 8), (7, 31), (9, 32), (5, 33), (3, 257), (6, 768)]
WIDE_ROWS = [(2, 4096), (3, 4099), (1, 32768), (2, 50257), (2, 70000)]


@pytest.mark.parametrize("dtype", WIDTHS, ids=label)
@pytest.mark.parametrize("shape", ROWS + WIDE_ROWS, ids=label)
def test_row_reductions(target, shape, dtype):
    def function(x, weight):
        normal = F.layer_norm(x + 5, x.shape[-1:], weight)
        return statistics(x, -1), x.softmax(-1), normal

    # Away from zero, so that a tail padded with zeros would show in every statistic. The norm is
    # nearer: at -6, the last bit of a row's mean is worth more than the floor of the comparison.
    x = target.randn(*shape, dtype=dtype) - 6
    target.check(function, x, target.randn(shape[-1], dtype=dtype), generated=True)


@pytest.mark.parametrize("dtype", WIDTHS, ids=label)
@pytest.mark.parametrize("shape", [(2, 2), (3, 700), (129, 5), (64, 64), (2503, 37)], ids=label)
def test_column_reductions(target, shape, dtype):
    x = target.randn(*shape, dtype=dtype) - 6
    target.check(lambda x: (statistics(x, 0), x.softmax(0)), x, generated=True)


@pytest.mark.parametrize("shape", [(3, 17, 5), (4, 96, 40), (2, 1, 9)], ids=label)
def test_middle_outer_and_whole_reductions(target, shape):
    def function(x):
        return statistics(x, 1), x.log_softmax(1), x - x.mean((0, 2), keepdim=True), x / x.sum()

    target.check(function, target.randn(*shape) - 6, generated=True)


def test_reductions_of_views(target):
    def function(x):
        return x.mT.sum(-1), x[:, 1::2, 3:].amax(-1), x.flip(-1).softmax(-1), x.mT.flatten(1).sum(1)

    target.check(function, target.randn(3, 14, 70) - 6, generated=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.int8, torch.bool], ids=label)
def test_reductions_of_other_widths(target, dtype):
    def function(x):
        return [(x.sum(dim), x.amin(dim), x.any(dim)) for dim in (0, 1)]

    target.check(function, target.randint(-90, 90, 45, 300).to(dtype), generated=True)


def test_long_sums_are_as_accurate_as_eagers(target):
    def function(rows, columns):
        return rows.sum(1), rows.mean(), columns.sum(0)

    rows = torch.full((2, 1 << 18), 0.1, device=target.device)
    target.check(function, rows, rows.view(-1, 32), generated=True)


@pytest.mark.parametrize("shape", [(6, 4, 80, 80), (5, 4, 83, 163)], ids=label)
def test_variances_of_more_than_a_kernel_can_hold(target, shape):
    def function(x):
        normal = F.batch_norm(x, None, None, training=True)
        return torch.var_mean(x, (0, 2, 3)), x.std(), normal

    # The chunks differ in their means, or else the spread between them would go untested.
    x = target.randn(*shape) + target.randn(shape[0], 1, shape[2], 1)
    target.check(function, x, generated=True)


@pytest.mark.parametrize(
    "shape", [(5, 33), on_sim((3, 4096)), (2, 9001), on_sim((300, 7)), (16500, 2)], ids=label
)
def test_scans(target, shape):
    def function(x, counts):
        return x.cumsum(1), x.cumsum(0) * 2, (counts | 1).cumprod(1), (counts | 1).cumprod(0)

    target.check(function, target.randn(*shape) + 2, target.randint(-9, 9, *shape), generated=True)


def test_sums_of_nothing(target):
    def function(no_rows, no_columns):
        return no_rows.sum(0), no_rows.sum(1), no_rows.softmax(1), no_columns.sum(1) + 1

    target.check(function, target.randn(0, 4), target.randn(4, 0), generated=True)


def test_tensors_that_fill_the_gpu(target):
    """Schedules change once there is work for every multiprocessor."""
    if target.name == "sim":
        pytest.skip("too large to simulate quickly")

    def function(x, row):
        return (x * row).tanh(), x.softmax(1), x.sum(0), x.t().contiguous()

    x, row = target.randn(4099, 1096, dtype=HALF) - 1, target.randn(1096, dtype=HALF)
    target.check(function, x, row, generated=True)


def test_neighbouring_terms_cancel_first_on_the_cpu(host):
    terms = torch.tensor([1e8, -1e8, 1.0, 2.0])
    assert host.compile(lambda x: x.sum())(terms) == 3

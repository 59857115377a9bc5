"""`dynamic_shapes=` on `torch_mlc.compile`."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import torch_mlc


def scaled(x, y):
    return (x * y[:, None]).softmax(0)


BATCH = Dim("batch", max=100)


@pytest.mark.parametrize(
    "shapes",
    [
        {"x": {0: BATCH}, "y": {0: BATCH}},
        ({-2: Dim.AUTO, 1: None}, [Dim.DYNAMIC]),
        {"x": (BATCH, Dim.STATIC), "y": (BATCH,)},
    ],
)
def test_the_spellings_of_export(target, variants, shapes):
    examples = target.randn(4, 6), target.randn(4)
    compiled = torch_mlc.compile(scaled, examples, dynamic_shapes=shapes, **target.options)
    for batch in (4, 2, 100, 4, 6):
        target.check(scaled, target.randn(batch, 6), target.randn(batch), compiled=compiled)
    assert len(variants) == 1 and "tensor<?x6xf32>" in compiled.ir("linalg")


def test_sizes_of_zero_and_one_get_variants(host):
    shapes = {"x": {0: BATCH}, "y": {0: BATCH}}
    compiled = torch_mlc.compile(scaled, (host.randn(1, 6), host.randn(1)), dynamic_shapes=shapes)
    for batch in (1, 5, 0, 1, 7):
        host.check(scaled, host.randn(batch, 6), host.randn(batch), compiled=compiled)


def test_a_branch_on_a_size_is_guarded_and_reported(host):
    def function(x):
        return x + 1 if x.shape[0] > 8 else x - 1

    compiled = torch_mlc.compile(function, (host.randn(4),), dynamic_shapes=[{0: Dim("n")}])
    for length in (4, 8, 9, 3, 30):
        host.check(function, host.randn(length), compiled=compiled)
    (recompile,) = torch_mlc.explain(function, (host.randn(4),)).recompiles
    assert "x.size()[0] <= 8" in recompile.cause


def test_other_strides_get_a_variant_and_another_offset_does_not(host, variants):
    compiled = torch_mlc.compile(torch.exp, (host.randn(4, 8),), dynamic_shapes=[{0: Dim.AUTO}])
    host.check(torch.exp, host.randn(9, 8)[4:], compiled=compiled)
    assert len(variants) == 1
    host.check(torch.exp, host.randn(8, 5).t(), compiled=compiled)
    host.check(torch.exp, host.randn(5, 16)[:, :8], compiled=compiled)


def test_an_integer_that_may_change(target, variants):
    def function(x, count, *, shift):
        return x * count + shift

    shapes = {"count": Dim.DYNAMIC}
    examples = (target.randn(5), 3), {"shift": 2}
    compiled = torch_mlc.compile(function, *examples, dynamic_shapes=shapes, **target.options)
    for count in (3, 0, 1, 1000):
        target.check(function, target.randn(5), count, shift=2, compiled=compiled)
    assert len(variants) == 1
    with pytest.raises(TypeError, match="'count': expected an int from zero up, but got -1"):
        compiled(target.randn(5), -1, shift=2)


def test_nested_arguments_weights_and_gradients(host, variants):
    class Model(nn.Linear):
        def forward(self, batch, *rest):
            return super().forward(batch["x"]).tanh() + rest[1]

    def call(rows):
        return {"scale": 2, "x": host.randn(rows, 4)}, None, host.randn(rows, 3)

    model, rows = Model(4, 3), {0: Dim("rows")}
    compiled = torch_mlc.compile(model, call(5), dynamic_shapes=({"x": rows}, None, rows))
    for arguments in map(call, (5, 2, 19)):
        ours, eager = (
            torch.autograd.grad(f(*arguments).sum(), model.weight) for f in (compiled, model)
        )
        torch.testing.assert_close(ours, eager)
    assert len(variants) == 3


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ((101, 6), 202, "'x': size 0 is 101, and not from 0 to 100"),
        ((5, 7), 10, r"'x': expected a torch.float32 tensor of shape \(\?, 6\)"),
        ((5, 6), 12, r"'y': size 0 is 12, and not 2\*batch for batch = 5"),
    ],
)
def test_a_call_outside_the_declared_sizes_is_refused(host, x, y, message):
    examples, shapes = (host.randn(4, 6), host.randn(8)), ({0: BATCH}, {0: 2 * BATCH})
    compiled = torch_mlc.compile(lambda x, y: (x + 1, y + 1), examples, dynamic_shapes=shapes)
    with pytest.raises(ValueError, match=message):
        compiled(host.randn(*x), host.randn(y))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": None}, "names 'z', which is none of 'x', 'y'"),
        ([None], "has 1 entries, for 2 arguments"),
        ({"x": {2: BATCH}}, "of 'x' must give a Dim for some of its 2 axes"),
        ({"x": {0: "batch"}}, "of 'x' must hold only torch.export.Dim and None"),
        (True, "must be a dict or a tuple, not bool"),
    ],
)
def test_a_malformed_option_is_refused(host, shapes, message):
    with pytest.raises(torch_mlc.CompileError, match=message):
        torch_mlc.compile(scaled, (host.randn(4, 6), host.randn(4)), dynamic_shapes=shapes)

"""`mlc-run --benchmark`: edit a schedule, and time it."""

import re

import numpy as np
import pytest
import torch
from torch.export import Dim

import torch_mlc
from torch_mlc import CompileError
from torch_mlc.cli import execution
from torch_mlc.cli.run import run

SCHEDULE = r"#mlc\.schedule<\[(\d+), (\d+)\]"
ELEMENTWISE = """
func.func @main(%x: tensor<?x8xTYPE>) -> tensor<?x8xTYPE> attributes {mlc.example_shapes = SHAPES} {
  %y = OP %x, %x : tensor<?x8xTYPE>
  return %y : tensor<?x8xTYPE>
}
"""


def elementwise(op="arith.addf", type_="f32", shapes="[[600, 8]]"):
    return ELEMENTWISE.replace("OP", op).replace("TYPE", type_).replace("SHAPES", shapes)


@pytest.fixture
def time_table(tmp_path, progress, capfd):
    """Gives the table's rows, split into words."""

    def call(text, *options):
        (tmp_path / "input.mlir").write_text(text)
        capfd.readouterr()
        assert run([str(tmp_path / "input.mlir"), "--benchmark", *options], progress) == 0
        header, *rows = capfd.readouterr().out.splitlines()
        assert header.split() == ["total", "µs", "calls", "each", "µs", "name"]
        return [row.split() for row in rows]

    return call


@pytest.fixture
def timed(monkeypatch):
    """The plan and the arrays of each measurement."""
    calls, measure = [], execution.measure

    def recorded(plan, target, arrays):
        calls.append((plan, arrays))
        return measure(plan, target, arrays)

    monkeypatch.setattr(execution, "measure", recorded)
    return calls


@pytest.fixture(scope="module")
def softmax():
    return torch_mlc.compile(lambda x: x.softmax(-1), (torch.ones(96, 64),)).ir("fused")


def test_an_edited_schedule_is_run_and_timed(time_table, timed, softmax, tmp_path):
    x, paths = torch.randn(96, 64), [tmp_path / "x.npy", tmp_path / "y.npy"]
    np.save(paths[0], x)
    taller = re.sub(SCHEDULE, lambda old: f"#mlc.schedule<[{2 * int(old[1])}, {old[2]}]", softmax)
    for text in (softmax, taller):
        (total, calls, each, name), overall = time_table(text, f"-i{paths[0]}", f"-o{paths[1]}")
        assert name.startswith("reduce_softmax_") and overall == [total, calls]
        assert calls == "1" and 0 < float(total) == float(each) < 1e6
        np.testing.assert_allclose(np.load(paths[1]), x.softmax(-1), rtol=1e-5)
        paths[1].unlink()
    before, after = (plan.steps[0].kernel.binary for plan, _ in timed)
    assert before != after


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("[1, 24], [1, 1], [1, 16]", "a tile of 24 is no multiple of 1 x 16"),
        ("[1, 48], [1, 1], [1, 3]", "must be powers of two"),
        ("[4, 64], [4, 4], [1, 16]", r"on a CPU, a reduction.* needs threads \[n, 1\]"),
    ],
)
def test_an_impossible_schedule_gets_a_diagnostic(time_table, softmax, schedule, message):
    with pytest.raises(CompileError, match=rf"input\.mlir:\d+:\d+: .*{message}"):
        time_table(re.sub(r"#mlc\.schedule<[^>]*>", f"#mlc.schedule<{schedule}>", softmax))


def test_a_tiled_program_refuses_another_tile(time_table, mlc_opt, softmax):
    tiled = mlc_opt(softmax, "--emit=tiled")
    wider = re.sub(SCHEDULE, lambda old: f"#mlc.schedule<[{old[1]}, {2 * int(old[2])}]", tiled)
    with pytest.raises(CompileError, match="does not fit the tile"):
        time_table(wider)


def test_inputs_are_made_up(time_table, timed):
    def function(table, rows, keep):
        table.mul_(2)
        return (table[rows] * keep).sort(0).values.sort(1).values

    examples = torch.ones(8, 6).bfloat16().T, torch.arange(40), torch.ones(8, dtype=torch.bool)
    compiled = torch_mlc.compile(function, examples, dynamic_shapes=[None, {0: Dim("n")}, None])
    *rows, overall = time_table(compiled.ir("fused"))
    assert [row[1] for row in rows if row[3] == "aten.sort.default"] == ["2"]
    totals = [float(row[0]) for row in rows]
    assert totals == sorted(totals, reverse=True)
    assert float(overall[0]) == pytest.approx(sum(totals), abs=0.1 * len(totals))
    ((_, (table, indices, keep)),) = timed
    assert [a.dtype.name for a in (table, indices, keep)] == ["bfloat16", "int64", "bool"]
    assert table.shape == (6, 8) and table.any() and indices.size and not indices.any()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA GPU")
def test_timing_on_cuda(time_table, tmp_path):
    x, paths = np.ones((1 << 22, 8), np.float32), [tmp_path / "x.npy", tmp_path / "y.npy"]
    np.save(paths[0], x)
    (small, *_), _ = time_table(elementwise())
    (large, *_), _ = time_table(elementwise(), f"-i{paths[0]}", f"-o{paths[1]}")
    assert 0 < float(small) < float(large)
    np.testing.assert_array_equal(np.load(paths[1]), 2 * x)


def test_made_up_inputs_have_the_example_shapes(time_table, timed):
    time_table(elementwise(), "--target=cpu")
    assert timed[0][1][0].shape == (600, 8)


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        (elementwise(), "sim", "the simulator's time says nothing"),
        (elementwise("arith.divsi", "i32"), "cpu", "division by zero.*give your own with --input"),
        (elementwise(shapes="[[-1, 8]]"), "cpu", "argument 0 cannot be made up"),
        (elementwise(shapes='["600"]'), "cpu", "must hold lists of integers"),
    ],
    ids=["sim", "division", "negative", "text"],
)
def test_what_cannot_be_timed(time_table, text, target, message):
    with pytest.raises(CompileError, match=message):
        time_table(text, f"--target={target}")

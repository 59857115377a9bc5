"""`mlc-run` on linalg files that were not made by this compiler, against NumPy."""

from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from torch_mlc.errors import CompileError

INPUTS = Path(__file__).parent / "Inputs"


def source(name):
    return (INPUTS / f"{name}.mlir").read_text()


def floats(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def integers(*shape, dtype=np.int32):
    return np.random.default_rng(shape).integers(1, 100, shape, dtype)


def matmul(x, w, b):
    return [np.maximum(x @ w + b, 0)]


def contractions(a, b, v):
    a, b, v = (array.astype(np.int32) for array in (a, b, v))
    return a @ b, v @ v + 7


def reductions(x):
    powers = np.exp(x.transpose(1, 2, 0))
    return x.sum((0, 2)) + 1, powers / powers.sum(1, keepdims=True)


def windows(x, w):
    conv = np.einsum("nyxcij,ijcf->nyxf", sliding_window_view(x, (3, 3), (1, 2)), w)
    return conv, x[:, :4, :4].reshape(1, 2, 2, 2, 2, 2).max((2, 4))


def slices(x, v):
    updated, poked = x.copy(), x.copy()
    updated[2, 1:7:2], poked[2, 0] = v, 9
    return x[:, 1::3], x[:4, 7], updated, poked


def joins(x, y):
    padded = np.arange(len(x) + 3, dtype=np.int32)[:, None].repeat(5, 1)
    padded[1:-2, :3] = x
    return np.concatenate([x, y, x], 1), padded


def reshapes(x, y, z):
    return (x.ravel() + y).reshape(-1, 2, 3), z.reshape(2, 2), -z


def constants(x):
    literals = [[1, -2], [3, 2**40]], [True, False, True], [0.1, 0.1]
    sums = np.int32([[0, 1, 2], [1, 2, 3]])
    return x * np.float16([0.5, -2, 3]), *map(np.array, literals), sums, x


def scalars(alpha, x):
    scale = alpha * x[-1] ** 3
    return x * scale, scale, np.stack([alpha, x[-1]])


def assertions(x, y):
    return [x // y]


CASES = [
    (matmul, [floats(5, 19), floats(19, 7), floats(7)]),
    (matmul, [floats(0, 3), floats(3, 2), floats(2)]),
    (contractions, [-integers(*s, dtype=np.int8) for s in [(2, 3, 5), (2, 5, 4), (5,)]]),
    (reductions, [floats(4, 5, 6)]),
    (windows, [floats(1, 6, 9, 2), floats(3, 3, 2, 4)]),
    (slices, [floats(3, 8), floats(3)]),
    (slices, [floats(6, 8), floats(3)]),
    (joins, [integers(4, 3), integers(4, 2)]),
    (reshapes, [floats(5, 6), floats(30), floats(4)]),
    (constants, [floats(3, dtype=np.float16)]),
    (scalars, [np.float32(1.5), floats(21)]),
    (assertions, [integers(9) * 50, integers(9)[::-1]]),
]


@pytest.mark.parametrize("target", [pytest.param(None, id="native"), "sim"])
@pytest.mark.parametrize(("reference", "arrays"), CASES, ids=[case[0].__name__ for case in CASES])
def test_results(mlc_run, reference, arrays, target):
    expected = reference(*arrays)
    results = mlc_run(source(reference.__name__), *arrays, results=len(expected), target=target)
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-5)
        else:
            np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize(
    ("name", "arrays", "results", "message"),
    [
        ("matmul", [floats(2, 3), floats(4, 5), floats(5)], 1, r"x1.npy: .*\(3, 5\), got \(4, 5\)"),
        ("reshapes", [floats(5, 6), floats(29), floats(4)], 3, r"x1.npy: .*\(30,\), got \(29,\)"),
        ("reductions", [floats(4, 5, 6, dtype=float)], 2, "x0.npy: .*float32, got float64"),
        ("reductions", [floats(4, 5)], 2, "x0.npy: .*expected rank 3, got 2"),
        ("reductions", [], 2, "takes 1 argument, but got 0 --input"),
        ("assertions", [integers(2), integers(2)], 2, "has 1 result, but got 2 --output"),
        ("slices", [floats(2, 8), floats(3)], 4, "mlir:8:14: index 2 is outside .* s0 = 2"),
        ("windows", [floats(1, 3, 9, 2), floats(3, 3, 2, 4)], 2, "mlir:13:11: index 3 is outside"),
        ("scalars", [np.float32(1), floats(0)], 3, "index out of range"),
        ("assertions", [integers(1), integers(1)], 1, "mlir:7:3: assertion failed: too short"),
        ("assertions", [np.int32([1, 0]), integers(2)], 1, "mlir:10:5: .* failed: not positive"),
        ("assertions", [integers(2), np.int32([1, 0])], 1, "integer division by zero"),
    ],
)
def test_inputs_that_the_program_cannot_take(mlc_run, tmp_path, name, arrays, results, message):
    with pytest.raises(CompileError, match=message):
        mlc_run(source(name), *arrays, results=results, target="cpu")
    assert not (tmp_path / "y0.npy").exists()


def test_a_lowered_file_remembers_what_it_assumed(mlc_opt, mlc_run):
    fused = mlc_opt(source("slices"), "--target=cpu", "--emit=fused")
    with pytest.raises(CompileError, match=r"opt-input:6:10: .*s0 = 3"):
        mlc_run(fused, floats(3, 8), floats(3), results=4)


def test_integers_have_no_sign(mlc_run):
    text = "func.func @main(%x: tensor<2xi8>) -> tensor<2xi8> { return %x : tensor<2xi8> }"
    assert mlc_run(text, np.uint8([255, 1]))[0].tolist() == [-1, 1]


def test_math_ops_that_are_expanded(mlc_run):
    text = """
    !t = tensor<5xf32>
    func.func @main(%x: !t, %n: tensor<5xi32>) -> (!t, !t, tensor<5xi1>) {
      %low = arith.constant dense<-1.0> : !t
      %high = arith.constant dense<2.0> : !t
      %clamped = math.clampf %x to [%low, %high] : !t
      %power = math.fpowi %x, %n : !t, tensor<5xi32>
      %infinite = math.isinf %x : !t
      return %clamped, %power, %infinite : !t, !t, tensor<5xi1>
    }"""
    x, n = np.float32([-1, 4, -np.inf, np.nan, 0.5]), np.int32([2**24 + 1, -2, 3, 0, 3])
    expected = x.clip(-1, 2), [-1, 1 / 16, -np.inf, 1, 1 / 8], np.isinf(x)
    for result, wanted in zip(mlc_run(text, x, n, results=3), expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize(
    ("name", "one", "three"), [("f8E4M3FN", 0x38, 0x44), ("f8E5M2", 0x3C, 0x42)]
)
def test_a_file_holds_fp8_as_its_codes(mlc_run, name, one, three):
    text = f"""
    func.func @main(%x: tensor<2x{name}>, %y: tensor<2xf32>) -> (tensor<2xf32>, tensor<2x{name}>) {{
      %0 = arith.extf %x : tensor<2x{name}> to tensor<2xf32>
      %1 = arith.truncf %y : tensor<2xf32> to tensor<2x{name}>
      return %0, %1 : tensor<2xf32>, tensor<2x{name}>
    }}"""
    wide, codes = mlc_run(text, np.uint8([one, three]), np.float32([3, 1]), results=2)
    assert (wide.tolist(), codes.tolist(), codes.dtype) == ([1, 3], [three, one], np.uint8)

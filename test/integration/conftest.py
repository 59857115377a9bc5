"""`mlc-opt` and `mlc-run`, called in this process so that torch is loaded only once."""

import itertools
import tempfile

import numpy as np
import pytest

from torch_mlc.cli.isolation import Progress
from torch_mlc.cli.opt import optimize
from torch_mlc.cli.run import run


@pytest.fixture
def progress():
    with tempfile.TemporaryFile(buffering=0) as native_output:
        yield Progress(native_output)


@pytest.fixture
def mlc_opt(tmp_path, progress):
    def call(text, *options):
        source, output = tmp_path / "opt-input", tmp_path / "opt-output"
        source.write_text(text)
        assert optimize([str(source), *options, "-o", str(output)], progress) == 0
        return output.read_text()

    return call


@pytest.fixture
def mlc_run(tmp_path, progress):
    """By default on the GPU, if there is one. A diagnostic is raised as `CompileError`."""

    def call(text, *arrays, results=1, target=None):
        source = tmp_path / "input.mlir"
        source.write_text(text)
        inputs = [tmp_path / f"x{i}.npy" for i in range(len(arrays))]
        outputs = [tmp_path / f"y{i}.npy" for i in range(results)]
        for path, array in zip(inputs, arrays, strict=True):
            np.save(path, array)
        options = itertools.chain(
            (f"--input={path}" for path in inputs),
            (f"--output={path}" for path in outputs),
            [f"--target={target}"] if target else [],
        )
        assert run([str(source), *options], progress) == 0
        return [np.load(path) for path in outputs]

    return call

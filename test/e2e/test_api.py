"""`explain`, the levels of IR, options, and the errors that a caller can meet."""

import inspect
import re
import time

import pytest
import torch
from torch import nn

import torch_mlc

GPU_LEVELS = {
    "torch": "torch.aten.exp",
    "linalg": "linalg.generic",
    "fused": "func.func private",
    "tiled": '"mlc.load"',
    "gpu": "gpu.module",
    "nvvm": "nvvm.shfl",
    "llvm": "ptx_kernel",
    "ptx": ".entry",
}


def model(x, w):
    hidden = (x @ w).relu()
    return hidden.softmax(-1)


def examples():
    return torch.randn(4, 8), torch.randn(8, 64)


def test_explain_names_ops_reasons_and_source_lines():
    report = torch_mlc.explain(model, examples())
    first = inspect.getsourcelines(model)[1] + 1
    (kernel,), (call,) = report.kernels, report.library_calls
    assert kernel.torch_ops == ("aten.relu", "aten._softmax")
    assert [line.strip() for line in str(report).splitlines()] == [
        "1 kernel and 1 library call for cpu",
        f"aten.mm.default: because {call.reason}",
        f"remedy: {call.advice}",
        "1. library call aten.mm.default",
        "float32[4, 8], float32[8, 64] -> float32[4, 64]",
        f"because {call.reason}",
        f"from {__file__}:{first}",
        f"2. kernel {kernel.name}",
        "float32[4, 64] -> float32[4, 64]",
        "fuses aten.relu, aten._softmax",
        f"from {__file__}:{first}, {first + 1}",
    ]
    assert "matmuls" in call.reason


def test_compiling_and_explaining_change_no_state():
    layer, x = nn.BatchNorm1d(3), torch.ones(4, 3)
    random_state = torch.get_rng_state()
    for entry in (torch_mlc.compile, torch_mlc.explain):
        entry(lambda x: layer(x.add_(1)) + torch.rand(3), (x,))
    assert x.eq(1).all() and layer.num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("gpu", ["sm_80", "sm_90"])
def test_each_level_for_a_gpu_that_need_not_be_here(gpu):
    compiled = torch_mlc.compile(model, examples(), target=gpu)
    for level, mark in GPU_LEVELS.items():
        assert mark in compiled.ir(level), level
    assert f".target {gpu}" in compiled.ir("ptx")


def test_an_unknown_level_lists_the_known_ones():
    with pytest.raises(
        torch_mlc.CompileError, match=r"no level 'ptx'.*torch, linalg, fused, tiled"
    ):
        torch_mlc.compile(model, examples()).ir("ptx")


def test_the_dump_folder_gets_every_level(tmp_path, monkeypatch):
    compiled = torch_mlc.compile(model, examples(), target="sm_90")
    monkeypatch.setenv("MLC_DUMP_DIR", str(tmp_path / "new"))
    torch_mlc.compile(model, examples(), target="sm_90")
    (folder,) = (tmp_path / "new").iterdir()
    dumped = {path.stem.partition("-")[2]: path.read_text() for path in sorted(folder.iterdir())}
    assert list(dumped) == list(GPU_LEVELS)
    assert all(mark in dumped[level] for level, mark in GPU_LEVELS.items())
    assert dumped["ptx"] == compiled.ir("ptx")


def test_code_for_a_gpu_refuses_host_tensors():
    cause = "move them to the GPU" if torch.cuda.is_available() else "no CUDA driver or no GPU"
    with pytest.raises(RuntimeError, match=f"sm_90.*{cause}"):
        torch_mlc.compile(model, examples(), target="sm_90")(*examples())
    with pytest.raises(RuntimeError, match=f"sm_80.*{cause}"):
        torch.compile(model, backend="mlc", options={"target": "sm_80"})(*examples())


@pytest.mark.parametrize(
    "wrong, error, found",
    [
        (torch.ones(8, 65), ValueError, "shape (8, 65)"),
        (torch.ones(8), ValueError, "shape (8,)"),
        (torch.ones(8, 64).half(), ValueError, "torch.float16"),
        (torch.ones(8, 64, device="meta"), ValueError, "on meta"),
        (None, TypeError, "NoneType"),
    ],
    ids=["size", "rank", "dtype", "device", "type"],
)
def test_a_wrong_argument_is_named(wrong, error, found):
    x, w = examples()
    compiled = torch_mlc.compile(model, (x, w))
    compiled(x, w)
    expected = "argument 'w': expected a torch.float32 tensor of shape (8, 64) on cpu, but got "
    with pytest.raises(error, match=f"{re.escape(expected)}.*{re.escape(found)}"):
        compiled(x, wrong)
    assert torch.equal(compiled(w=w, x=x), compiled(x, w))


def test_a_wrong_nested_or_missing_argument_is_named():
    compiled = torch_mlc.compile(lambda batch: batch["ids"][1] + 1, ({"ids": list(examples())},))
    with pytest.raises(ValueError, match=re.escape("batch['ids'][0]")):
        compiled({"ids": [torch.ones(1), torch.ones(8, 64)]})
    with pytest.raises(TypeError, match="not arranged like the examples"):
        compiled({"mask": []})
    with pytest.raises(TypeError, match="'batch'"):
        compiled()


def test_a_forbidden_library_call_is_named():
    message = r"test_api.py:\d+.*aten.median"
    with pytest.raises(torch_mlc.CompileError, match=message):
        torch_mlc.compile(lambda x: x.median(), (torch.ones(3),), library_calls=False)
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x.median(), backend="mlc", options={"library_calls": False})(
            torch.ones(3)
        )


@pytest.mark.parametrize(
    "options, message",
    [
        ({"taget": "cpu"}, "unknown option 'taget'; the options are target"),
        ({"target": "tpu"}, "unknown target 'tpu'; the targets are .*sm_90"),
        ({"library_calls": "no"}, "library_calls must be True or False"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(torch_mlc.CompileError, match=message):
        torch_mlc.compile(model, examples(), **options)
    with pytest.raises(Exception, match=message):
        torch.compile(model, backend="mlc", options=options)(*examples())


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_torchs_modes_are_accepted(host, mode):
    host.check(model, *examples(), compiled=torch.compile(model, backend="mlc", mode=mode))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x if x.sum() > 0 else -x, "branches on a tensor's value"),
        (lambda x: x * time.monotonic(), r"test_api.py:\d+: .*monotonic"),
        (lambda x: x.unsqueeze_(0), "inplace view on a graph input"),
    ],
    ids=["branch", "untraceable", "shape"],
)
def test_what_is_not_one_graph_points_to_torch_compile(function, message):
    with pytest.raises(torch_mlc.CompileError, match=rf"{message}.*torch\.compile"):
        torch_mlc.compile(function, (torch.ones(3),))


def test_a_lone_tensor_is_not_a_tuple_of_examples():
    with pytest.raises(TypeError, match=r"example_args must be a tuple"):
        torch_mlc.compile(torch.relu, torch.ones(3))

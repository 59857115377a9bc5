"""The report's page, in a real browser, and what else shows a user the compiler's work."""

import html
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from tools import sass
from torch import nn

import torch_mlc
from torch_mlc.explaining import page
from torch_mlc.targets import toolkit

HOSTILE = "</script><img src=x onerror=\"document.title='owned'\"><!--/*style*/"


@pytest.fixture(scope="module")
def tab():
    sync_api = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("there is no chromium on the PATH")
    with sync_api.sync_playwright() as playwright:
        tab, errors = playwright.chromium.launch(executable_path=chromium).new_page(), []
        tab.on("pageerror", errors.append)
        tab.on("request", lambda request: request.url.startswith("file:") or errors.append(request))
        yield tab
    assert not errors


def show(tab, report, path):
    report.save_html(path / "report.html")
    tab.goto((path / "report.html").as_uri())


def press(tab, name):
    tab.get_by_role("button", name=name, exact=True).click()


def block(x, w):
    hidden = F.gelu(F.linear(x, w))
    return F.layer_norm(hidden, hidden.shape).cummax(1).values


@pytest.fixture(scope="module")
def gpu_report():
    examples = torch.ones(2, 128, 64).half().unbind()
    return torch_mlc.explain(block, (examples[0], examples[1][:64].clone()), target="sm_90")


def test_a_kernel_shows_its_source_schedule_resources_and_levels(tab, gpu_report, tmp_path):
    show(tab, gpu_report, tmp_path)
    assert tab.locator(".step b").all_inner_texts() == [
        "matmul_gelu",
        "reduce_layer_norm",
        "aten.cummax.default",
    ]
    text = tab.inner_text("#details")
    assert "hidden = F.gelu(F.linear(x, w))" in text
    assert re.search(r"schedule\s+instruction \w+.*registers\s+\d+.*shared memory\s+\d", text, re.S)
    assert "40 KiB moved" in text
    for level, expected in (("fused", "mlc.matmul"), ("gpu", "gpu.func"), ("ptx", ".entry matmul")):
        press(tab, level)
        tab.locator("pre", has_text=expected).wait_for()
    tab.locator(".step").first.press("ArrowDown")
    assert "reduces only runs of up to 128 of its columns" in tab.inner_text("#details")
    tab.fill("input", "cummax.def")
    assert "the op has no decomposition" in tab.inner_text("#details")
    press(tab, "Memory")
    tab.locator(".chart rect").first.click()
    assert tab.inner_text("h2").startswith("matmul_gelu")
    press(tab, "Compile time")
    assert "mlc-fuse" in tab.inner_text("main") and "ptxas" in tab.inner_text("main")
    press(tab, "IR")
    tab.locator("pre", has_text="torch.aten").wait_for()


def test_library_calls_are_grouped_with_their_advice(tab, gpu_report, tmp_path):
    show(tab, gpu_report, tmp_path)
    press(tab, "Library calls")
    (call,) = gpu_report.library_calls
    assert all(text in tab.inner_text("main") for text in (call.op, call.reason[1:], call.advice))


def test_a_notebook_shows_it_in_a_frame(tab, gpu_report):
    tab.set_content(gpu_report._repr_html_())
    tab.frame_locator("iframe").locator("pre", has_text="mlc.dot").wait_for()


def test_names_and_source_stay_text(tab, tmp_path):
    path = tmp_path / "<b>model.py"
    path.write_text(f"def model(x):\n    return x.exp()  # {HOSTILE}\n")
    scope = {}
    exec(compile(path.read_text(), str(path), "exec"), scope)
    scope["model"].__name__ = HOSTILE
    show(tab, torch_mlc.explain(scope["model"], (torch.ones(3),)), tmp_path)
    assert tab.title() == tab.inner_text("h1") == HOSTILE and not tab.locator("img").count()
    assert f"<b>model.py:2\treturn x.exp()  # {HOSTILE}".split() == tab.inner_text("table").split()


def test_a_thousand_kernels(tab, gpu_report, tmp_path, monkeypatch):
    add_graph = page._Data.add_graph

    def repeated(data, graph):
        add_graph(data, graph)
        data.steps[:] = [data.steps[n % 2] | {"after": [max(n - 9, 0)]} for n in range(1000)]

    monkeypatch.setattr(page._Data, "add_graph", repeated)
    show(tab, replace(gpu_report, _page=gpu_report._page.__wrapped__), tmp_path)
    tab.locator(".step").nth(999).click(timeout=5000)
    assert tab.inner_text("h2").startswith("reduce_layer_norm")
    tab.fill("input", "aten.gelu")
    assert tab.locator(".step").count() == 500


class Branching(nn.BatchNorm1d):
    def forward(self, x):
        y = super().forward(x.add_(1))
        if y.sum() > -1:
            return y.exp()
        return y


def test_graph_breaks_and_times(target, tab, tmp_path):
    model, x = target.module(Branching(8)).train(), target.randn(300, 8)
    if target.name == "sim":
        with pytest.raises(torch_mlc.CompileError, match="sim cannot be timed on CPU tensors"):
            torch_mlc.explain(torch.exp, (x,), profile=True, **target.options)
        return
    before = x.clone()
    report = torch_mlc.explain(model, (x,), profile=True)
    (pause,) = report.graph_breaks
    assert pause.reason == "the code branches on a tensor's value"
    assert pause.sources[0].endswith(f":{Branching.forward.__code__.co_firstlineno + 2}")
    assert report.steps[-1].torch_ops == ("aten.exp",) and " µs" in str(report)
    assert all(0 < kernel.seconds < 1 for kernel in report.kernels)
    assert torch.equal(x, before) and not model.running_mean.any() and not model.num_batches_tracked
    show(tab, report, tmp_path)
    assert "1 graph break" in tab.inner_text("#summary")
    press(tab, "Roofline")
    assert tab.locator(".chart circle").count() == len(report.kernels)


def test_a_model_is_traced_as_torch_compile_does():
    def function(x):
        y = x.sin()
        print(end="")
        return y.cos()

    for model in function, *(torch.compile(function, backend="mlc") for _ in range(2)):
        report = torch_mlc.explain(model, (torch.ones(3),))
        assert [type(step).__name__[0] for step in report.steps] == ["K", "G", "K"]
    assert html.escape("<h1") in report._repr_html_()


def test_a_shared_constant_lends_a_kernel_neither_its_name_nor_its_line():
    def function(x):
        y = F.layer_norm(x, (8,)).sort().values
        return y.softmax(-1)

    _, last = torch_mlc.explain(function, (torch.ones(4, 8),)).kernels
    assert last.name.startswith("reduce_softmax_") and last.torch_ops == ("aten._softmax",)
    assert last.sources == (f"{__file__}:{function.__code__.co_firstlineno + 2}",)


def test_kernels_show_in_the_profiler(target):
    if target.name == "sim":
        pytest.skip("the simulator is not profiled")
    x = target.randn(4, 8)
    compiled = target.export(lambda x: x.softmax(-1), x)
    with torch.profiler.profile() as profile:
        compiled(x).sum().item()
    assert any(event.name.startswith("reduce_softmax_") for event in profile.events())


def test_line_information_leads_to_python_and_changes_no_instruction(monkeypatch, tmp_path):
    def kernel_of(function):
        compiled = torch_mlc.compile(function, (torch.ones(64, 64),), target="sm_90")
        return compiled.ir("ptx"), compiled.inference.plan.steps[0].kernel.binary

    def first(x):
        return x.exp().softmax(-1)

    def second(x):
        return x.exp().softmax(-1)

    plain = kernel_of(first)
    monkeypatch.setenv("MLC_LINE_INFO", "1")
    for function in (first, second):
        (ptx, binary), line = kernel_of(function), function.__code__.co_firstlineno + 1
        assert __file__ in ptx and ".loc" not in plain[0].replace(".local", "")
        assert sass.disassemble(binary).opcodes == sass.disassemble(plain[1]).opcodes
        (tmp_path / "kernel.cubin").write_bytes(binary)
        command = [toolkit.cuobjdump().with_name("nvdisasm"), "-g", tmp_path / "kernel.cubin"]
        assert f'"{__file__}", line {line}' in subprocess.check_output(command, text=True)

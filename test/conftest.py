"""What every test shares: a private cache, a lean process, and the choice of targets."""

import atexit
import gc
import logging
import os
import runpy
import sys
from collections import Counter
from dataclasses import replace

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read the user's cache nor fill it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("MLC_DUMP_DIR", raising=False)
        yield


@pytest.fixture(autouse=True)
def private_warm_starts(request, monkeypatch):
    """A test that patches the front end must not be given what another test has traced."""
    from torch_mlc.driver import build

    entry_key = build._entry_key
    monkeypatch.setattr(build, "_entry_key", lambda key: entry_key(f"{request.node.nodeid} {key}"))


@pytest.fixture
def run_tool(monkeypatch, capfd):
    """`python -m`, which must succeed, but in this process, which has loaded torch already."""

    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module, *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            runpy.run_module(module, run_name="__main__")
        output, errors = capfd.readouterr()
        assert stop.value.code == 0, output + errors
        return output

    return run


@pytest.fixture
def set_processors(monkeypatch):
    """Has every GPU seem to have so many SMs, to the compiler and to a launch."""
    from torch_mlc.runtime.dispatch.gpu import GpuKernel
    from torch_mlc.targets import description

    def set_to(count):
        gpu, fit_to = description._gpu, GpuKernel.fit_to
        monkeypatch.setattr(description, "_gpu", lambda *a: replace(gpu(*a), processors=count))
        monkeypatch.setattr(GpuKernel, "fit_to", lambda kernel, _: fit_to(kernel, count))

    return set_to


def pytest_addoption(parser):
    parser.addoption("--every-target", action="store_true", help="ignore the `usually_on` marks")


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        mark = item.get_closest_marker("usually_on")
        target = item.callspec.params.get("target") if hasattr(item, "callspec") else None
        return bool(mark) and target in ("cpu", "sim") and target not in mark.args

    if not config.getoption("every_target"):
        config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
        items[:] = [item for item in items if not is_left_out(item)]


def pytest_configure(config):
    meaning = "of cpu and sim, run only on these, which keeps the suite short; a GPU runs all"
    config.addinivalue_line("markers", f"usually_on(*targets): {meaning}")
    # Each of xdist's workers would otherwise start a thread and a compiler for every core.
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        share = len(os.sched_getaffinity(0)) // int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.environ.setdefault("MLC_WORKERS", str(max(share, 1)))
    gc.set_threshold(50_000)  # Importing and tracing make many objects, and little garbage.


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk all of torch.
    atexit.register(gc.unfreeze)  # Or else MLIR's bindings report leaks.
    # pytest adds its handlers to each logger that does not propagate. If this one has a handler,
    # torch describes every graph and tensor that it traces.
    logging.getLogger("torch.__trace").propagate = True


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", ())
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"skipped {count}: {reason}")

"""CPU kernels run on PyTorch's threads."""

import ctypes
import threading
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import torch_mlc
from torch_mlc.measure.accuracy import difference
from torch_mlc.runtime.dispatch import cpu


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def heavy(x):
    for _ in range(6):
        x = (x.sin() + 2).log().exp().tanh()
    return x


@pytest.fixture(scope="module")
def compiled():
    shapes = {"x": {0: torch.export.Dim("length", max=1 << 26)}}
    return torch_mlc.compile(heavy, (torch.ones(100),), dynamic_shapes=shapes)


def shares_of(run, monkeypatch):
    """For each kernel that `run` compiles and launches, the parts that it is offered in."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 5)
    shares, real = [], ctypes.cast(cpu.parallel_for(), signature)

    @signature
    def watching(first, stop, grain, *rest):
        shares.append(-(-stop // grain))
        return real(first, stop, grain, *rest)

    monkeypatch.setattr(cpu, "parallel_for", lambda: watching)
    run()
    return shares


def test_the_number_of_threads_changes_no_result():
    def function(x):
        return x.sum(), x.view(-1, 64).sum(0), x.view(64, -1).softmax(1)

    x, results = torch.randn(1 << 20), []
    compiled = torch_mlc.compile(function, (x,))
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(compiled(x))
    assert all(map(torch.equal, *results))
    assert not difference(results[0], function(x), function(x.double()), scale=1.0)


def test_the_threads_are_those_of_eager(compiled):
    def seconds_by_thread():
        stats = {path.parent.name: path.read_text() for path in tasks.glob("*/schedstat")}
        return {name: int(text.split()[0]) / 1e9 for name, text in stats.items()}

    def busy_threads(count):
        torch.set_num_threads(count)
        compiled(x)  # Dynamo traces again for each count.
        x.sin()
        time.sleep(0.05)  # Idle threads spin for a while.
        before = seconds_by_thread()
        compiled(x)
        spent = {name: now - before.get(name, 0) for name, now in seconds_by_thread().items()}
        busy = {name for name, seconds in spent.items() if seconds > max(spent.values()) / 3}
        assert busy <= before.keys()
        return len(busy)

    tasks, x = Path("/proc/self/task"), torch.randn(1 << 23)
    compiled(x)
    assert [busy_threads(count) for count in (1, 2, 3)] == [1, 2, 3]


def test_only_a_large_kernel_is_shared(monkeypatch):
    def run():
        shapes = {"x": {1: torch.export.Dim("columns", max=1 << 20)}}
        rows = torch_mlc.compile(
            lambda x: x.softmax(1), (torch.ones(32, 9),), dynamic_shapes=shapes
        )
        for columns in (9, 100_000):
            x = torch.randn(32, columns)
            torch.testing.assert_close(rows(x), x.softmax(1))

    small, large = shares_of(run, monkeypatch)
    assert small == 1 < large


def test_a_scatter_repeats_with_duplicate_indices(monkeypatch):
    def scatter(x, index, updates):
        return x.index_add_(0, index, updates)

    def run():
        ours = torch_mlc.compile(scatter, (torch.zeros(3), index, updates))
        assert torch.equal(
            ours(torch.zeros(3), index, updates), scatter(torch.zeros(3), index, updates)
        )

    index, updates = torch.randint(3, (1 << 20,)), torch.randn(1 << 20)
    assert shares_of(run, monkeypatch) == [1]


def test_a_fault_in_any_thread_is_raised():
    table, index = torch.randn(9), torch.zeros(1 << 20, dtype=torch.int64)
    gather = torch_mlc.compile(lambda table, index: table[index], (table, index))
    for position in (0, len(index) - 1):
        with pytest.raises(IndexError):
            gather(table, index.index_fill(0, torch.tensor(position), 9))


def test_python_runs_during_a_kernel(compiled):
    torch.set_num_threads(1)
    x, times = torch.randn(1 << 23), []
    worker = threading.Thread(target=lambda: compiled(x))
    start = time.perf_counter()
    worker.start()
    while worker.is_alive():
        times.append(time.perf_counter())
        time.sleep(0.001)
    longest = max(
        b - a for a, b in zip([start, *times], [*times, time.perf_counter()], strict=True)
    )
    assert longest < (time.perf_counter() - start) / 2


def test_a_forked_worker_runs_and_compiles(compiled):
    def collate(rows):
        return compiled(rows[0]), torch.compile(lambda x: x.cos() * 3, backend="mlc")(rows[0])

    data = torch.randn(2, 1 << 18)
    compiled(data[0])  # The parent's pool has threads, which the child lacks.
    loader = DataLoader(
        data, collate_fn=collate, num_workers=1, multiprocessing_context="fork", timeout=120
    )
    for row, results in zip(data, loader, strict=True):
        torch.testing.assert_close(tuple(results), (heavy(row), row.cos() * 3))

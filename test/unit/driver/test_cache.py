"""The folder of entries, under damage, failures, other processes and its limit."""

import os
import signal
from pathlib import Path

import pytest
from graphs import finish, run_script, start_script

from torch_mlc import CompileError
from torch_mlc.driver.cache import Cache, configured_cache

OPEN = """
        from torch_mlc.driver.cache import configured_cache
        cache = configured_cache()
        key = "{:064x}".format
"""

key = "{:064x}".format


def used_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: bytes(len(data)),
        lambda data: data.replace(b"binary", b"binarz"),
    ],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(damage, cache_folder):
    cache = configured_cache()
    cache.store(key(1), b"binary")
    (entry,) = cache_folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.load(key(1)) is None
    cache.store(key(1), b"binary")
    assert cache.load(key(1)) == b"binary"


def test_an_entry_under_another_name_is_a_miss(cache_folder):
    cache = configured_cache()
    cache.store(key(1), b"one")
    (entry,) = cache_folder.iterdir()
    entry.rename(entry.with_stem(key(2)))
    assert cache.load(key(2)) is None


def test_the_least_recently_used_go_and_other_files_stay(cache_folder):
    cache_folder.mkdir()
    (cache_folder / "notes.entry").write_text("mine")
    cache = Cache(cache_folder, 1 << 20)
    for number in range(60):
        cache.store(key(number), bytes(50_000))
        os.utime(cache_folder / f"{key(number)}.entry", (number, number))
        assert cache.load(key(0)) is not None
        assert used_bytes(cache_folder) <= 1 << 20
    kept = [number for number in range(1, 60) if cache.load(key(number))]
    assert len(kept) >= 15 and kept == list(range(60 - len(kept), 60))
    assert (cache_folder / "notes.entry").exists()


def test_an_entry_over_the_limit_evicts_nothing(cache_folder):
    cache = Cache(cache_folder, 1 << 20)
    cache.store(key(1), b"small")
    cache.store(key(2), bytes(2 << 20))
    assert (cache.load(key(1)), cache.load(key(2))) == (b"small", None)


def test_a_process_killed_while_writing(tmp_path, cache_folder):
    cache = configured_cache()
    cache.store(key(1), b"old")
    code = """
        import resource
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        cache.store(key(1), bytes(100_000))
    """
    process = start_script(tmp_path, OPEN + code)
    process.communicate()
    assert process.returncode == -signal.SIGXFSZ
    (leftover,) = cache_folder.glob("*.partial")
    assert leftover.stat().st_size == 50_000
    assert cache.load(key(1)) == b"old"
    os.utime(leftover, (0, 0))
    Cache(cache_folder, 60_000).store(key(2), b"new")
    assert not leftover.exists() and cache.load(key(2)) == b"new"


def test_four_processes_write_read_and_trim_at_once(tmp_path, cache_folder):
    code = """
        import random
        generator, hits = random.Random(os.environ["SEED"]), 0
        print(flush=True)
        sys.stdin.read(1)
        for _ in range(300):
            number = generator.randrange(60)
            value = bytes([number]) * 30_000
            cache.store(key(generator.randrange(60, 64)), bytes(30_000))
            found = cache.load(key(number))
            assert found in (None, value)
            hits += found is not None
            cache.store(key(number), value)
        print(hits)
    """
    settings = [{"MLC_CACHE_MB": "1", "SEED": str(seed)} for seed in range(4)]
    start, signal_start = os.pipe()
    processes = [start_script(tmp_path, OPEN + code, each, stdin=start) for each in settings]
    for process in processes:
        process.stdout.readline()
    os.close(signal_start)
    os.close(start)
    assert all(int(finish(process)) > 20 for process in processes)
    assert used_bytes(cache_folder) <= 1.25 * (1 << 20)
    assert not list(cache_folder.glob("*.partial"))


@pytest.mark.parametrize(
    ("obstacle", "cause"),
    [
        # Root may write anywhere, so it becomes another user.
        ("os.chmod('.', 0o555); os.geteuid() or os.seteuid(65534)", "Permission denied"),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))", "File too large"),
    ],
)
def test_a_read_only_or_full_folder_costs_one_warning(obstacle, cause, tmp_path, cache_folder):
    code = f"""
        import pathlib, resource, warnings
        cache.store(key(0), b"earlier")
        os.chdir(cache.folder)
        cache.folder = pathlib.Path()  # Another user cannot pass through the test's folder.
        {obstacle}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for number in range(1, 4):
                cache.store(key(number), b"later")
        print(cache.load(key(0)), cache.load(key(1)), len(caught), caught[0].message)
    """
    output = run_script(tmp_path, OPEN + code)
    cache_folder.chmod(0o700)
    assert output.startswith("b'earlier' None 1 torch-mlc cannot write") and cause in output
    assert len(list(cache_folder.iterdir())) == 1


def test_where_the_cache_is(monkeypatch, cache_folder):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("XDG_CACHE_HOME", "/scratch")
    assert configured_cache().folder == cache_folder
    monkeypatch.delenv("MLC_CACHE_DIR")
    assert configured_cache().folder == Path("/scratch/torch-mlc")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert configured_cache().folder == Path("/home/ada/.cache/torch-mlc")


def test_a_limit_of_zero_turns_it_off(monkeypatch, cache_folder):
    configured_cache().store(key(1), b"earlier")
    monkeypatch.setenv("MLC_CACHE_MB", "0")
    configured_cache().store(key(2), b"later")
    assert configured_cache().load(key(1)) is None
    assert len(list(cache_folder.iterdir())) == 1


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("MLC_CACHE_MB", "1G")
    with pytest.raises(CompileError, match="MLC_CACHE_MB must be a whole number"):
        configured_cache()

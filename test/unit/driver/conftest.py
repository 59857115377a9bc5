import tempfile

import pytest

from torch_mlc.driver.build import COUNTERS


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """Each test starts with an empty cache, and keeps its reproducers to itself."""
    monkeypatch.setenv("MLC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("MLC_CACHE_MB", raising=False)
    monkeypatch.setenv("MLC_WORKERS", "2")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "cache"


@pytest.fixture
def counted():
    """Gives the graphs compiled, the kernels compiled and the hits since it was last called."""
    last = dict(COUNTERS)

    def difference():
        names = ("graphs_compiled", "kernels_compiled", "cache_hits")
        found = tuple(COUNTERS[name] - last[name] for name in names)
        last.update(COUNTERS)
        return found

    return difference

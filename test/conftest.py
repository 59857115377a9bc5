"""What every test shares: a private cache, and one thread for each worker."""

import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read the user's cache nor fill it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("MLC_DUMP_DIR", raising=False)
        yield


def pytest_configure():
    # Each of xdist's workers would otherwise start a thread for every core.
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ.setdefault("OMP_NUM_THREADS", "1")

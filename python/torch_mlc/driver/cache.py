"""A folder of entries that any number of processes may read, write and trim, with no locks.

An entry is written under a temporary name and then renamed, so it is whole or absent. It starts
with a checksum of its key and contents, which also covers a power cut and a misplaced file.
"""

import functools
import hashlib
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch_mlc.driver.serialization import deserialize, serialize
from torch_mlc.errors import CompileError
from torch_mlc.indexing import round_up

_DEFAULT_MEGABYTES = 512
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# The folder may be one that holds a user's files too, and only these are ever deleted.
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.(entry|[0-9a-f]{16}\.partial)")
_BLOCK_BYTES = 4096
# A process measures the folder at its first write, and again whenever it has written this part of
# the limit. It then leaves as much free.
_HEADROOM = 1 / 16


class Cache:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self.folder, self._limit = folder, limit_bytes
        self._allowance = 0.0
        self._has_warned = False

    def has(self, key: str) -> bool:
        """It may still prove damaged."""
        return bool(self._limit) and os.path.exists(self._path(key))

    def load(self, key: str) -> Any:
        """The value that was stored, or None if it is missing or damaged."""
        if not self._limit:
            return None
        path = self._path(key)
        try:
            data = path.read_bytes()
            if data[:_CHECKSUM_BYTES] != _checksum(key, data[_CHECKSUM_BYTES:]):
                return None
            value = deserialize(data[_CHECKSUM_BYTES:])
        except (OSError, ValueError):
            return None
        with suppress(OSError):
            os.utime(path)  # The entries that were used longest ago go first.
        return value

    def store(self, key: str, value: Any) -> None:
        if not self._limit:
            return
        contents = serialize(value)
        data = _checksum(key, contents) + contents
        if _disk_bytes(len(data)) > self._limit * (1 - _HEADROOM):
            return
        try:
            self._write(key, data)
            self._allowance -= _disk_bytes(len(data))
            if self._allowance < 0:
                self._trim()
        except OSError as error:
            self._warn(error)

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.entry"

    def _write(self, key: str, data: bytes) -> None:
        # Entries hold machine code, so others must not be able to put theirs here.
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = self.folder / f"{key}.{os.urandom(8).hex()}.partial"
        try:
            partial.write_bytes(data)
            with suppress(FileNotFoundError):  # Another process has just trimmed it away.
                partial.replace(self._path(key))
        finally:
            with suppress(OSError):
                partial.unlink()

    def _trim(self) -> None:
        """What a killed process left half written ages like an entry that nobody uses."""
        files = []
        with os.scandir(self.folder) as listing:
            for file in listing:
                if _OWN_FILE.fullmatch(file.name):
                    with suppress(FileNotFoundError):
                        status = file.stat()
                        files.append((status.st_mtime_ns, _disk_bytes(status.st_size), file.path))
        self._allowance = self._limit * _HEADROOM
        excess = sum(size for _, size, _ in files) + self._allowance - self._limit
        for _, size, path in sorted(files):
            if excess <= 0:
                break
            with suppress(FileNotFoundError):
                os.unlink(path)
            excess -= size

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"torch-mlc cannot write to its cache in {self.folder} ({error.strerror}), so "
                "other processes will compile again; MLC_CACHE_DIR moves the cache",
                stacklevel=1,
            )


def configured_cache() -> Cache:
    """The cache that the environment names now."""
    megabytes = os.environ.get("MLC_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise CompileError(f"MLC_CACHE_MB must be a whole number of megabytes, not {megabytes!r}")
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("MLC_CACHE_DIR") or os.path.join(shared, "torch-mlc")
    return _open(Path(os.path.expanduser(folder)).absolute(), int(megabytes) << 20)


_open = functools.cache(Cache)


def _checksum(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def _disk_bytes(size: int) -> int:
    return round_up(max(size, 1), _BLOCK_BYTES)

"""One digest of everything that compiles: our own source, and the tools that it drives."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path

from torch_mlc.errors import CompileError
from torch_mlc.targets import toolkit

CHANGED = "torch-mlc or one of its tools has changed on disk since this process imported it"

_OWN_PACKAGES = ("torch_mlc", "mlc_dialects")
_DISTRIBUTIONS = ("torch-mlir", "llvmlite", "triton")


def fingerprint() -> str:
    """Reads the disk, so it changes when a checkout is edited or a tool is upgraded."""
    parts = [sys.version, *map(_version, _DISTRIBUTIONS), *_toolkit(), *_sources()]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def package_folders() -> list[Path]:
    specs = [util.find_spec(package) for package in _OWN_PACKAGES]
    return [Path(spec.origin).parent for spec in specs if spec and spec.origin]


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "none"


def _toolkit() -> Iterator[object]:
    """People swap these files inside an installed wheel, which its version does not show."""
    with suppress(CompileError, OSError):
        for path in (*toolkit.ptxas_files(), toolkit.libdevice()):
            status = path.stat()
            yield path.name, status.st_size, status.st_mtime_ns


def _sources() -> Iterator[object]:
    for root in package_folders():
        for path in sorted(root.rglob("*.py")):
            try:
                yield path.relative_to(root).parts, hashlib.sha256(path.read_bytes()).digest()
            except OSError:  # Such as an editor's lock, which is a link to nowhere.
                continue

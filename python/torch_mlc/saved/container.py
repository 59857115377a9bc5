"""A safetensors file with a description, a format version and a checksum of everything."""

import json
import os
import tempfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from torch_mlc.errors import CompileError, LoadError

FORMAT, VERSION = "torch-mlc", 1


def write(path: Path, description: Any, tensors: Mapping[str, Tensor]) -> None:
    """The file is whole or as it was, whatever happens."""
    for dtype, name in {tensor.dtype: name for name, tensor in tensors.items()}.items():
        try:
            safetensors.torch.save({name: torch.empty(0, dtype=dtype, device="cpu")})
        except (KeyError, safetensors.SafetensorError):
            raise CompileError(f"the weight {name!r} is {dtype}, which safetensors lacks") from None
    # Copies, since safetensors takes no tensors that share memory.
    dense = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    text = json.dumps(description, separators=(",", ":"))
    metadata = {"format": FORMAT, "version": str(VERSION), "model": text}
    metadata["crc32"] = _checksum(text, dense)
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise OSError(f"cannot save to {path}, which is no regular file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}, since there is no folder {path.parent}")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".torch-mlc-") as folder:
        draft = Path(folder, "draft")
        draft.touch()  # For the permissions that any new file gets.
        mode = (path if path.exists() else draft).stat().st_mode
        try:
            safetensors.torch.save_file(dense, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot save to {path}: {error}") from None
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.chmod(mode)
        draft.replace(path)


def read(path: Path) -> tuple[Any, dict[str, Tensor]]:
    """The description, and the tensors on the CPU."""
    path.open("rb").close()  # For the usual errors, if it cannot be read at all.
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata)
            # A tensor would otherwise follow the file, if that is overwritten in place.
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    except safetensors.SafetensorError as error:
        raise LoadError(f"{path} is truncated, damaged, or no saved model: {error}") from None
    if metadata.get("crc32") != _checksum(metadata.get("model", ""), tensors):
        raise LoadError(f"{path} is damaged: its contents do not match its checksum")
    return json.loads(metadata["model"]), tensors


def _check_version(path: Path, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise LoadError(f"{path} is a safetensors file, but no model that torch-mlc saved")
    version = 0
    with suppress(ValueError):
        version = int(metadata.get("version", ""))
    if version > VERSION:
        raise LoadError(
            f"{path} has format version {version}, and this torch-mlc reads up to {VERSION}: "
            "upgrade it"
        )
    if version < 1:
        raise LoadError(f"{path} is damaged: it has no format version")


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    total = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype} {[*tensor.shape]}".encode(), total)
        if tensor.numel():
            total = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"

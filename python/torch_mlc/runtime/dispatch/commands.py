"""Lists of launches, as `loop.ll` reads them."""

import ctypes
import functools
import platform
import struct
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Sequence
from importlib import resources
from typing import TypeVar

import torch

from torch_mlc.errors import CompileError
from torch_mlc.runtime.cpu.elf import ObjectCode

_Word = TypeVar("_Word")

NO_ROOTS = bytes(8)


def command(kernel: _Word, arguments: Sequence[tuple[int, _Word]]) -> list[_Word | int]:
    """The words of one launch. An argument is the number of a root, and an offset from it."""
    words: list[_Word | int] = [kernel, len(arguments)]
    for root, offset in arguments:
        words += root, offset
    return words


def roots_packer(count: int) -> Callable[..., bytes]:
    """Takes the addresses of the roots from 1 on."""
    return struct.Struct(f"8x{count}q").pack


class NativeKernel(ABC):
    """A loaded kernel, for one value of the symbolic sizes."""

    def __init__(self, description: ctypes.Structure, sizes: Sequence[int]) -> None:
        self._description, self._sizes = description, sizes
        self.address = ctypes.addressof(description)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.run(self.alone([tensor.data_ptr() for tensor in tensors]), NO_ROOTS)

    def alone(self, addresses: Sequence[int]) -> "Commands":
        arguments = [(0, value) for value in (*addresses, *self._sizes)]
        return Commands(command(self.address, arguments), [self])

    @abstractmethod
    def run(self, commands: "Commands", roots: bytes) -> None:
        """Runs commands of any kernels that are on this one's device."""


class Commands:
    """Never changed, so threads may share it. It has at least one command."""

    def __init__(self, words: Iterable[int], kernels: Sequence[NativeKernel]) -> None:
        self._words, self.kernels = array("q", words), kernels
        self.address, self.count = self._words.buffer_info()[0], len(kernels)

    def from_number(self, first: int) -> "Commands":
        start = 0
        for _ in range(first):
            start += 2 + 2 * self._words[start + 1]
        return Commands(self._words[start:], self.kernels[first:])


def failure(result: int) -> tuple[int, int]:
    """The number of the command that failed, and its status."""
    return (result >> 32) - 1, result & 0xFFFFFFFF


def entry_point(name: str, argument_count: int) -> Callable[..., int]:
    """ctypes releases the GIL during a call."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * argument_count)(
        _loop().symbols[name]
    )


@functools.cache
def _loop() -> ObjectCode:
    """It is compiled beforehand, since a saved model runs without LLVM."""
    code = resources.files(__package__).joinpath(f"loop.{platform.machine()}.o")
    if not code.is_file():
        raise CompileError(f"torch-mlc does not run on {platform.machine()} processors")
    return ObjectCode(code.read_bytes())

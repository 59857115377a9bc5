"""Loads and launches kernels through the CUDA driver API, in the contexts that torch uses."""

import contextlib
import ctypes
import functools
import struct
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from cuda.bindings import driver

from torch_mlc.errors import CompileError

# A kernel's parameters take at most 32764 bytes.
_MAX_ARGUMENTS = 4095


class CudaError(RuntimeError):
    """A call to the CUDA driver failed."""


class CudaKernel:
    """One function of a cubin, loaded on one device.

    The code is unloaded when this object dies, so it must outlive any CUDA graph that captured it.
    """

    def __init__(self, cubin: bytes, symbol: str, device_index: int) -> None:
        self._symbol = symbol
        self._context = _primary_context(device_index)
        with _managing_modules(self._context):
            module = _check(driver.cuModuleLoadData(cubin), f"loading the kernel {symbol}")
            # At exit the driver may be gone already, and it frees everything itself.
            weakref.finalize(self, _unload, module, self._context).atexit = False
            self._function = _check(
                driver.cuModuleGetFunction(module, symbol.encode()), f"finding the kernel {symbol}"
            )

    def launch(self, blocks: int, threads: int, stream: int, arguments: Sequence[int]) -> None:
        """Queue the kernel on `stream`. Each argument is one 64-bit pointer or signed integer."""
        values, pointers = _parameters.buffers
        struct.pack_into(_FORMATS[len(arguments)], values, 0, *arguments)
        result = driver.cuLaunchKernel(
            self._function, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, 0
        )
        if not result[0] or blocks == 0:  # The driver refuses an empty grid, which has no work.
            return
        # A new thread has no context until its first CUDA runtime call. Asking only after a
        # failure keeps the question out of every other launch.
        if int(_check(driver.cuCtxGetCurrent(), "reading the context")) != int(self._context):
            _check(driver.cuCtxSetCurrent(self._context), "setting the context")
            self.launch(blocks, threads, stream, arguments)
        else:
            _check(result, f"launching {self._symbol} with {blocks} blocks of {threads} threads")


class _Parameters(threading.local):
    """Space for a launch's arguments, and the array of pointers to them that the driver takes.

    The driver copies the values before it returns, also into a graph, but it runs without the
    interpreter lock. So each thread has one such space, for all its launches.
    """

    def __init__(self) -> None:
        values = (ctypes.c_int64 * _MAX_ARGUMENTS)()
        start = ctypes.addressof(values)
        addresses = range(start, start + ctypes.sizeof(values), 8)
        self._pointers = (ctypes.c_void_p * _MAX_ARGUMENTS)(*addresses)
        self.buffers = (memoryview(values), ctypes.addressof(self._pointers))


_parameters = _Parameters()
_FORMATS = [f"{count}q" for count in range(_MAX_ARGUMENTS + 1)]


def _check(result: tuple[Any, ...], action: str) -> Any:
    """Take a driver call's `(status, value)` or `(status,)`, and return the value or raise."""
    if result[0]:
        _, description = driver.cuGetErrorString(result[0])
        cause = (description or b"unknown error").decode()
        raise CudaError(f"{action} failed with {result[0].name}: {cause}")
    return result[-1]


@functools.cache
def _primary_context(device_index: int) -> Any:
    try:
        _check(driver.cuInit(0), "starting the driver")
    except (RuntimeError, OSError) as error:  # The bindings raise these if there is no libcuda.
        raise CompileError(
            "running GPU kernels needs an NVIDIA GPU and its driver, and none is usable here; "
            f"use CPU tensors and the target 'cpu' instead ({error})"
        ) from None
    device = _check(driver.cuDeviceGet(device_index), f"opening GPU {device_index}")
    return _check(driver.cuDevicePrimaryCtxRetain(device), f"opening GPU {device_index}")


@contextlib.contextmanager
def _managing_modules(context: Any) -> Iterator[None]:
    """Make `context` current, and allow calls that would otherwise spoil a graph capture."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    _check(driver.cuCtxPushCurrent(context), "entering the context")
    try:
        mode = _check(driver.cuThreadExchangeStreamCaptureMode(relaxed), "setting the capture mode")
        try:
            yield
        finally:
            _check(driver.cuThreadExchangeStreamCaptureMode(mode), "restoring the capture mode")
    finally:
        _check(driver.cuCtxPopCurrent(), "leaving the context")


def _unload(module: Any, context: Any) -> None:
    with _managing_modules(context):
        _check(driver.cuModuleUnload(module), "unloading a kernel")

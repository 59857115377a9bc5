"""Loads kernels through the CUDA driver API, in the contexts that torch uses."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from cuda.bindings import driver

from torch_mlc.errors import CompileError
from torch_mlc.plan import Kernel


class CudaError(RuntimeError):
    """A call to the CUDA driver failed."""


class CudaFunction:
    """One function of a cubin, loaded on one device.

    The code is unloaded when this object dies, so it must outlive any CUDA graph that captured it.
    """

    def __init__(self, kernel: Kernel, device_index: int) -> None:
        symbol = kernel.name
        self.device_index, self.context = device_index, primary_context(device_index)
        with outside_capture(self.context):
            module = check(driver.cuModuleLoadData(kernel.binary), f"loading the kernel {symbol}")
            release_with(self, self.context, driver.cuModuleUnload, module)
            self.handle = check(
                driver.cuModuleGetFunction(module, symbol.encode()), f"finding the kernel {symbol}"
            )
            if kernel.shared_bytes:
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                result = driver.cuFuncSetAttribute(self.handle, limit, kernel.shared_bytes)
                check(result, f"reserving shared memory for {symbol}")


def take_context(context: Any) -> bool:
    """Makes it the current one, and tells whether it was not already."""
    if int(check(driver.cuCtxGetCurrent(), "reading the context")) == int(context):
        return False
    check(driver.cuCtxSetCurrent(context), "setting the context")
    return True


def enter_context(device_index: int) -> None:
    """A new thread has no context until its first call to the CUDA runtime."""
    check(driver.cuCtxSetCurrent(primary_context(device_index)), "setting the context")


def create_stream(device_index: int) -> int:
    """A stream that does not wait for the default one, and is never destroyed."""
    with outside_capture(primary_context(device_index)):
        independent = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        return int(check(driver.cuStreamCreate(int(independent)), "creating a stream"))


def check(result: tuple[Any, ...], action: str) -> Any:
    """Take a driver call's `(status, value)` or `(status,)`, and return the value or raise."""
    if result[0]:
        raise_error(result[0], action)
    return result[-1]


def raise_error(status: int, action: str) -> NoReturn:
    named = driver.CUresult(status)
    _, description = driver.cuGetErrorString(named)
    cause = (description or b"unknown error").decode()
    raise CudaError(f"{action} failed with {named.name}: {cause}")


@functools.cache
def driver_version() -> int:
    return int(check(driver.cuDriverGetVersion(), "reading the driver's version"))


@functools.cache
def primary_context(device_index: int) -> Any:
    try:
        check(driver.cuInit(0), "starting the driver")
    except (RuntimeError, OSError) as error:  # The bindings raise these if there is no libcuda.
        raise CompileError(
            "running GPU kernels needs an NVIDIA GPU and its driver, and none is usable here; "
            f"use CPU tensors and the target 'cpu' instead ({error})"
        ) from None
    device = check(driver.cuDeviceGet(device_index), f"opening GPU {device_index}")
    return check(driver.cuDevicePrimaryCtxRetain(device), f"opening GPU {device_index}")


@contextlib.contextmanager
def outside_capture(context: Any) -> Iterator[None]:
    """Make `context` current, and allow calls that would otherwise spoil a graph capture."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    check(driver.cuCtxPushCurrent(context), "entering the context")
    try:
        mode = check(driver.cuThreadExchangeStreamCaptureMode(relaxed), "setting the capture mode")
        try:
            yield
        finally:
            check(driver.cuThreadExchangeStreamCaptureMode(mode), "restoring the capture mode")
    finally:
        check(driver.cuCtxPopCurrent(), "leaving the context")


def release_with(owner: object, context: Any, release: Callable[..., Any], *handles: Any) -> None:
    """Calls `release(*handles)` when `owner` dies, which can be during anyone's capture."""

    def finalize() -> None:
        with outside_capture(context):
            release(*handles)

    # At exit the driver may be gone already, and it frees everything itself.
    weakref.finalize(owner, finalize).atexit = False

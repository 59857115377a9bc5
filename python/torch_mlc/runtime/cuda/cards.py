"""What the driver tells of a GPU, and of the share of it that a stream has."""

import functools

from cuda.bindings import driver

from torch_mlc.runtime.cuda.driver import check, driver_version, outside_capture, primary_context
from torch_mlc.targets.cards import Card


@functools.cache
def card_of(index: int) -> Card:
    def read(name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(driver.cuDeviceGetAttribute(attribute, device), f"reading GPU {index}"))

    primary_context(index)
    device = check(driver.cuDeviceGet(index), f"opening GPU {index}")
    # Memory moves data at both edges of its clock.
    bits = 2 * read("MEMORY_CLOCK_RATE") * read("GLOBAL_MEMORY_BUS_WIDTH")
    return Card(
        capability=10 * read("COMPUTE_CAPABILITY_MAJOR") + read("COMPUTE_CAPABILITY_MINOR"),
        processors=read("MULTIPROCESSOR_COUNT"),
        shared_memory_bytes=read("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        cache_bytes=read("L2_CACHE_SIZE"),
        memory_bytes=bits // (8 * max(read("CLOCK_RATE"), 1)),
        cuda=driver_version() // 1000,
    )


@functools.lru_cache(maxsize=256)
def share_of(index: int, stream: int) -> int | None:
    """The SMs of a stream that has only some, as one of a green context does. A handle that is
    used again may give an old answer, which costs only speed."""
    with outside_capture(primary_context(index)):
        failed, context = driver.cuStreamGetGreenCtx(stream)
        if failed or not int(context):
            return None
        kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        found = check(driver.cuGreenCtxGetDevResource(context, kind), "reading a green context")
    return int(found.sm.smCount)

"""What the native loop hands to the CUDA driver, which is a mock."""

import ctypes
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from cuda.bindings import driver

from torch_mlc.driver.serialization import deserialize, serialize
from torch_mlc.indexing import ONE, ZERO, symbol
from torch_mlc.plan import Kernel, TensorMap
from torch_mlc.runtime.cuda import driver as cuda_driver
from torch_mlc.runtime.cuda import tensor_maps
from torch_mlc.runtime.cuda.driver import CudaError
from torch_mlc.runtime.dispatch import gpu
from torch_mlc.runtime.dispatch.commands import Commands, command, entry_point, roots_packer

LARGE = TensorMap(1, 2, 8, sizes=(1000, 300, 2), strides=(1, 1024, 1 << 32), box=(64, 128, 1))
SMALL = TensorMap(0, 4, 0, sizes=(8, 8), strides=(1, 8), box=(8, 8))
DOMAIN = Kernel("k", b"", ONE, 128, tensor_maps=(LARGE, SMALL))
OK = driver.CUresult.CUDA_SUCCESS

_INT, _ADDRESS = ctypes.c_int, ctypes.c_void_p
_WIDE, _NARROW = ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_uint32)
_ENCODE = ctypes.CFUNCTYPE(
    _INT, _ADDRESS, _INT, _INT, _ADDRESS, _WIDE, _WIDE, _NARROW, _NARROW, _INT, _INT, _INT, _INT
)
_LAUNCH, _UPDATE = (ctypes.CFUNCTYPE(_INT, *[_ADDRESS] * count) for count in (4, 3))


class Driver:
    """Encodes a map as its address followed by ones, and notes each launch of three arguments.
    The bindings' own structures read what it is given."""

    def __init__(self):
        self.encoded, self.launches, self.settings, self.version = [], [], [], 13020
        self.thread = threading.local()
        self.thread.has_context = True
        self.callbacks = _LAUNCH(self.launch), _ENCODE(self.encode), _UPDATE(self.update)

    def encode(self, out, type_, rank, address, sizes, strides, box, steps, *modes):
        if not getattr(self.thread, "has_context", False):
            return int(driver.CUresult.CUDA_ERROR_INVALID_CONTEXT)
        if out % 64 or address % 16:
            return int(driver.CUresult.CUDA_ERROR_INVALID_VALUE)
        axes = sizes[:rank], strides[: rank - 1], box[:rank], steps[:rank]
        self.encoded.append((type_, address, *axes, *modes))
        ctypes.memmove(out, encoded(address), 128)
        return 0

    def take_context(self, context):
        had, self.thread.has_context = getattr(self.thread, "has_context", False), True
        return not had

    def launch(self, address, function, pointers, extra):
        config = driver.CUlaunchConfig(_ptr=address)
        attribute = driver.CUlaunchAttribute(_ptr=_ADDRESS.from_address(address + 40).value)
        overlaps = config.numAttrs == 1 and (
            attribute.id.name.endswith("PROGRAMMATIC_STREAM_SERIALIZATION")
            and attribute.value.programmaticStreamSerializationAllowed
        )
        self.settings.append((function, *extents(config), int(config.hStream), overlaps, extra))
        return self.note(pointers)

    def update(self, graph, node, address):
        given = driver.CUDA_KERNEL_NODE_PARAMS_v2(_ptr=address)
        self.settings.append((int(given.func), *extents(given), graph, node, given.extra))
        return self.note(given.kernelParams)

    def note(self, pointers):
        *arguments, large, small = (ctypes.c_void_p * 5).from_address(pointers)
        values = [ctypes.c_int64.from_address(argument).value for argument in arguments]
        self.launches.append((*values, ctypes.string_at(large, 128), ctypes.string_at(small, 128)))
        return 0


def extents(given):
    dims = [getattr(given, f"{kind}Dim{axis}") for kind in ("grid", "block") for axis in "XYZ"]
    return (*dims, given.sharedMemBytes)


def loaded(kernel=DOMAIN, sizes=()):
    return gpu.GpuKernel(kernel, SimpleNamespace(handle=77, context=None), sizes)


def encoded(address):
    return struct.pack("q", address) + b"\xff" * 120


def launch_of(first, second, size):
    return first, second, size, encoded(second + 16), encoded(first)


@pytest.fixture
def fake(monkeypatch):
    fake = Driver()
    table = (_ADDRESS * 3)(*[ctypes.cast(each, _ADDRESS) for each in fake.callbacks])
    monkeypatch.setattr(gpu, "_run_on_gpu", lambda: (entry_point("run_on_gpu", 6), table))
    monkeypatch.setattr(gpu, "take_context", fake.take_context)
    monkeypatch.setattr(cuda_driver.driver, "cuGetErrorString", lambda status: (OK, b"refused"))
    monkeypatch.setattr(tensor_maps, "driver_version", lambda: fake.version)
    return fake


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_launch_has_the_kernels_settings(fake, overlaps):
    kernel = replace(DOMAIN, blocks=symbol(0) * 3, shared_bytes=4096, overlaps=overlaps)
    loaded(kernel, [5]).launch([256, 512], 1 << 40)
    assert fake.settings == [(77, 15, 1, 1, 128, 1, 1, 4096, 1 << 40, overlaps, None)]
    assert fake.launches == [launch_of(256, 512, 5)]


def test_commands_run_in_order_and_skip_empty_grids(fake):
    kernels = [loaded(), loaded(replace(DOMAIN, blocks=ZERO)), loaded()]
    words = [
        word
        for n, kernel in enumerate(kernels)
        for word in command(kernel.address, [(1, 16 * n), (2, 0), (0, n)])
    ]
    kernels[0].run(Commands(words, kernels), roots_packer(2)(1024, 2048), 0)
    assert fake.launches == [launch_of(1024, 2048, 0), launch_of(1056, 2048, 2)]


def test_maps_follow_the_arguments(fake):
    loaded().launch([1 << 40, 1 << 41, -3], 0)
    assert fake.launches == [launch_of(1 << 40, 1 << 41, -3)]
    types, swizzles = driver.CUtensorMapDataType, driver.CUtensorMapSwizzle
    plain = driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE
    promotion = driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B
    zeros = driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
    assert fake.encoded == [
        (
            *(types.CU_TENSOR_MAP_DATA_TYPE_UINT16, (1 << 41) + 16),
            *([1000, 300, 2], [2048, 1 << 33], [64, 128, 1], [1, 1, 1]),
            *(plain, swizzles.CU_TENSOR_MAP_SWIZZLE_128B, promotion, zeros),
        ),
        (
            *(types.CU_TENSOR_MAP_DATA_TYPE_UINT32, 1 << 40, [8, 8], [32], [8, 8], [1, 1]),
            *(plain, swizzles.CU_TENSOR_MAP_SWIZZLE_32B, promotion, zeros),
        ),
    ]


def test_symbolic_sizes_get_maps_of_their_own(fake):
    rows = symbol(0)
    tensor = replace(LARGE, sizes=(1000, rows, 2), strides=(1, 1024, rows * 1024))
    for size in (500, 3):
        loaded(replace(DOMAIN, tensor_maps=(tensor, SMALL)), [size]).launch([256, 512], 0)
    assert [entry[2:4] for entry in fake.encoded[::2]] == [
        ([1000, 500, 2], [2048, 500 * 2048]),
        ([1000, 3, 2], [2048, 3 * 2048]),
    ]


def test_new_threads_launch_with_their_own_maps(fake):
    kernel, calls = loaded(), [(16 * i, 32 * i, i) for i in range(1, 300)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda arguments: kernel.launch(arguments, 0), calls))
    assert sorted(fake.launches) == [launch_of(*arguments) for arguments in calls]


def test_a_node_is_recorded_without_its_moving_buffer(fake):
    loaded().launch([256, 0, 7], 0)
    assert fake.launches == [(256, 0, 7, bytes(128), encoded(256))]


def test_only_nodes_whose_buffers_moved_are_updated(fake):
    nodes = gpu.KernelNodes([gpu.Node(n, loaded(), [(0, 256), (n, 0), (0, 7)]) for n in (1, 2)])
    first, second = driver.CUgraphExec(10), driver.CUgraphExec(20)
    for instance, last in ((first, 768), (first, 768), (first, 1024), (second, 1024)):
        nodes.point_at(instance, [512, last])
    assert fake.launches == [launch_of(256, at, 7) for at in (512, 768, 1024, 512, 1024)]
    updated = (10, 1), (10, 2), (10, 2), (20, 1), (20, 2)
    assert fake.settings == [(77, 1, 1, 1, 128, 1, 1, 0, *each, 0) for each in updated]


def test_a_failed_update_is_tried_again(fake):
    nodes = gpu.KernelNodes([gpu.Node(1, loaded(), [(0, 256), (1, 0), (0, 7)])])
    instance = driver.CUgraphExec(10)
    for _ in range(2):
        with pytest.raises(CudaError, match="tensor map of k"):
            nodes.point_at(instance, [514])


def test_an_old_drivers_wrong_bit_is_cleared_for_small_tensors(fake):
    fake.version = 13000
    loaded().launch([256, 512, 0], 0)
    *_, large, small = fake.launches[0]
    assert large == encoded(528)
    assert int.from_bytes(small, "little") ^ int.from_bytes(encoded(256), "little") == 1 << 85


def test_a_refused_address_is_named(fake):
    with pytest.raises(CudaError, match=r"tensor map of k failed with CUDA_ERROR_INVALID_VALUE"):
        loaded().launch([0x102, 512, 0], 0)


def test_maps_survive_the_cache():
    assert deserialize(serialize(DOMAIN)) == DOMAIN

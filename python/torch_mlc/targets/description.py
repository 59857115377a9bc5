"""What the compiler knows about each piece of hardware."""

import functools
import os
import re
from dataclasses import dataclass, replace

from torch_mlc.errors import CompileError
from torch_mlc.targets.cards import ARCHITECTURES, OLDEST, PORTABLE, Card


@dataclass(frozen=True)
class Costs:
    """What the cost model knows of a GPU. The defaults are a fit to schedules that were timed on an
    H100 and an H200, by `tools/fit_costs.py`. Those of memory are scaled to each card."""

    shared_bytes: int = 200
    """What an SM moves in a cycle in shared memory."""
    start_cycles: int = 2000
    cluster_cycles: int = 700
    step_cycles: int = 62
    tile_cycles: int = 485
    """What an epilogue takes besides its instructions."""
    line_centicycles: int = 156
    """For TMA to ask for a line of up to 128 bytes."""
    fetch_cycles: int = 225
    """From the release of a stage until it is full again."""
    stage_bytes: int = 40
    """And a cycle more for each so many of its bytes."""
    matmul_memory_bytes: int = 2200
    """What a matmul's blocks together move in a cycle to or from memory."""
    refetch_cycles: int = 8
    """For each row of tiles to fetch the right operand again, however many SMs share the work."""
    unaligned_refetch_cycles: int = 18
    """The same, where that operand's rows do not start at sectors."""
    mma_macs: int = 512
    """The multiply-adds that an SM surely does in a cycle, in kernels not tuned for it."""

    # The rest are for other kernels.
    launch_cycles: int = 2300
    memory_bytes: int = 2310
    """What the whole GPU moves in a cycle to or from memory."""
    cache_bytes: int = 7500
    """And to or from the L2 cache."""
    fetch_bytes: int = 33
    """The most of that which one SM can have."""
    cache_capacity: int = 32 << 20
    line_bytes: int = 2
    """What each cache line that is fetched costs besides its sectors, in bytes of traffic."""
    store_bytes: int = 120
    """What a store costs for each line, and below, for each sector that it writes a part of."""
    partial_bytes: int = 24
    atomic_bytes: int = 48
    """And an addition, for each sector."""
    unread_percent: int = 5
    """What it costs to leave a byte of a line to another block's load, and below, to its store."""
    unwritten_percent: int = 8
    crowded_centicycles: int = 10
    """For the whole GPU to serve a request for a sector that other blocks ask for at that time."""
    latency_cycles: int = 800
    barrier_cycles: int = 755
    lone_warp_centicycles: int = 250
    """For an instruction of a warp that has no other to hide its waits for results."""
    code_instructions: int = 20000
    """Code of this length runs at half the speed, since it misses the instruction caches."""
    wavefront_centicycles: int = 65
    block_centicycles: int = 148
    """To start a block."""


@dataclass(frozen=True, kw_only=True)
class Target:
    """A machine to compile for. Passes ask what it can do, never what it is called."""

    name: str
    is_gpu: bool
    chip: str
    """The processor, as LLVM and ptxas spell it."""
    features: str = ""
    """LLVM's feature string."""
    processors: int
    """Streaming multiprocessors or CPU cores. Affects only speed."""
    warp_size: int
    max_threads_per_block: int
    shared_memory_bytes: int
    """The most that one block can have."""
    vector_bytes: int
    """The widest load or store of one thread."""
    blocks_per_cluster: int = 1
    """The most blocks that can run together and reach each other's shared memory."""
    has_pdl: bool = False
    """Whether a kernel can start while the one before it ends: programmatic dependent launch."""
    has_tma: bool = False
    """Whether it has the tensor memory accelerator, which copies boxes of strided tensors."""
    has_wgmma: bool = False
    """Whether four warps can multiply matrices that are in shared memory: `wgmma`."""
    has_fp8_casts: bool = False
    """Whether it has instructions that convert to and from fp8."""
    has_vector_atomics: bool = False
    """Whether one instruction can add four floats to global memory."""
    has_vector_math: bool = False
    """Whether a CPU has fused multiply-adds, and PyTorch has SLEEF's functions for its vectors."""
    scales_floats: bool = False
    """Whether multiplying a vector by any powers of two is one instruction: `vscalefps`."""
    is_amd: bool = False
    """Whether it is one of AMD's CPUs, on which MKL has other kernels than on Intel's."""
    slows_mkl: bool = False
    """Whether a CPU has AVX-512, which MKL uses only on those from Intel."""
    has_onednn: bool = False
    """Whether a CPU's library calls may go to oneDNN."""
    has_tuned_matmuls: bool = False
    """Whether generated matmuls and attention are known to keep up with the libraries here.
    If not, those that arithmetic bounds have to be timed."""
    costs: Costs = Costs()
    simulated: bool = False
    has_line_info: bool = False
    """Whether a GPU's code says which line of the user's program each instruction is for."""
    runs_on: str = ""
    """The chip of the GPU that PTX is assembled for. With none, that is left to a driver."""
    cuda: int | None = None
    """The newest major release whose cubins that GPU's driver loads, if it is known."""

    @property
    def row_bytes_per_block(self) -> int:
        """The shared memory that a block may fill with data, and leave room for another block."""
        return self.shared_memory_bytes // 2 - 1024

    @property
    def max_threads_per_cluster(self) -> int:
        return self.max_threads_per_block * self.blocks_per_cluster


TARGET_NAMES = ("cpu", *(f"sm_{capability}" for capability in ARCHITECTURES), "sim")
DEFAULT_GPU = "sm_90"


@functools.cache
def _gpu(capability: int, card: Card | None = None) -> Target:
    """With the instructions of `capability`, and the amounts of the `card` if that has them too."""
    chip, ptx, mma_macs, typical = ARCHITECTURES.get(capability, PORTABLE)
    level, runs_on = int(chip.strip("sm_a")), chip
    is_inherited = card and card.capability > capability and not chip.endswith("a")
    if card is None or not (card.capability == capability or is_inherited):
        card = typical._replace(capability=capability)
    shared_bytes = card.shared_memory_bytes
    if card.capability != level:
        runs_on = f"sm_{card.capability}"
    if card.capability != capability:
        shared_bytes = min(shared_bytes, typical.shared_memory_bytes)
    # Where memory is shared with the CPU, the driver may not know its clock.
    card = card._replace(memory_bytes=card.memory_bytes or typical.memory_bytes)
    return Target(
        name=f"sm_{capability}",
        is_gpu=True,
        chip=chip,
        features=f"+ptx{ptx}",
        processors=card.processors,
        warp_size=32,
        max_threads_per_block=1024,
        shared_memory_bytes=shared_bytes,
        vector_bytes=16,
        blocks_per_cluster=8 if level >= 90 else 1,
        has_pdl=level >= 90,
        has_tma=level >= 90,
        has_fp8_casts=level >= 89,
        has_vector_atomics=level >= 90,
        has_wgmma=level == 90,
        has_tuned_matmuls=level == 90,
        costs=replace(_costs_of(card), mma_macs=mma_macs),
        runs_on=runs_on,
        cuda=card.cuda,
    )


def _costs_of(card: Card) -> Costs:
    fit, fitted = Costs(), ARCHITECTURES[90].typical
    return replace(
        fit,
        matmul_memory_bytes=fit.matmul_memory_bytes * card.memory_bytes // fitted.memory_bytes,
        memory_bytes=fit.memory_bytes * card.memory_bytes // fitted.memory_bytes,
        cache_bytes=fit.cache_bytes * card.processors // fitted.processors,
        cache_capacity=fit.cache_capacity * card.cache_bytes // fitted.cache_bytes,
    )


# Its kernels run on every GPU.
PORTABLE_GPU = replace(_gpu(86), chip=PORTABLE.chip, runs_on="")


# PyTorch's own switch for doing without a processor's newer instructions: a chip, and its features.
_LESSER_CPUS = {"avx2": ("x86-64-v3", ("avx", "avx2", "fma")), "default": ("x86-64", ("sse2",))}


def find_target(name: str, card: Card | None = None) -> Target:
    """The target called `name`. A GPU's amounts are those of the `card`, or of a typical one."""
    if name == "cpu":
        return _host()
    if name == "sim":
        return replace(_gpu(90), name="sim", simulated=True)
    return _gpu(capability_of(name), card)


def capability_of(name: object) -> int:
    if not isinstance(name, str) or not re.fullmatch(r"sm_[1-9][0-9]{1,3}", name):
        known = ", ".join(TARGET_NAMES)
        raise CompileError(f"unknown target {name!r}; the targets are {known}, and any later GPU")
    if (capability := int(name.removeprefix("sm_"))) < OLDEST:
        raise CompileError(
            f"{name} is too old: torch-mlc needs an NVIDIA GPU of compute capability 8.0 or more, "
            "such as an A100 or an RTX 30 series card"
        )
    return capability


@functools.cache
def _host() -> Target:
    import llvmlite.binding as llvm  # Slow to load, and GPU descriptions do without it.

    chip, features = llvm.get_host_cpu_name(), dict(llvm.get_host_cpu_features())
    # These instructions flush subnormal bf16 to zero, and LLVM uses them even to move a value.
    features.update({name: False for name in ("avx512bf16", "avxneconvert") if name in features})
    lesser = _LESSER_CPUS.get(os.environ.get("ATEN_CPU_CAPABILITY", ""))
    if lesser and all(map(features.get, lesser[1])):
        chip, features = lesser[0], dict.fromkeys(lesser[1], True)
    has_avx2, has_avx512 = features.get("avx2", False), features.get("avx512f", False)
    return Target(
        name="cpu",
        is_gpu=False,
        chip=chip,
        features=",".join(f"{'-+'[has]}{name}" for name, has in sorted(features.items())),
        processors=len(os.sched_getaffinity(0)),
        warp_size=1,
        max_threads_per_block=1,
        shared_memory_bytes=0,
        vector_bytes=64 if has_avx512 else 32 if features.get("avx") else 16,
        has_vector_math=has_avx2 and features.get("fma", False),
        scales_floats=has_avx512,
        has_onednn=True,
        is_amd=chip.startswith("znver"),
        slows_mkl=has_avx512 and chip.startswith("znver"),
    )

"""LLVM IR to PTX, and PTX to a cubin. Both may be called from several threads."""

import re
import subprocess
import tempfile
from pathlib import Path

from torch_mlc.errors import CompileError
from torch_mlc.targets import llvm_module, toolkit
from torch_mlc.targets.cubin import spills_halves
from torch_mlc.targets.description import Target
from torch_mlc.targets.libdevice import link_libdevice

_TRIPLE = "nvptx64-nvidia-cuda"
_MAX_SPILLED_BYTES = 256
_RESIDENT_BLOCKS = re.compile(r"^\.minnctapersm (?!1$)\d+$", re.MULTILINE)
# Where only the lower half of such a sum is used, ptxas 12.9 drops a constant term.
_PACKED_SUM = re.compile(r"\badd\.([su]16)x2\s+(\S+), (\S+), (\S+);")
_BY_HALVES = (
    r"{ .reg .b16 a, b, c, d; mov.b32 {a, b}, \3; mov.b32 {c, d}, \4; "
    r"add.\1 a, a, c; add.\1 b, b, d; mov.b32 \2, {a, b}; }"
)


def to_ptx(llvm_ir: str, target: Target) -> str:
    """Optimise the LLVM IR that MLIR printed, and return its PTX.

    A multiply and an add without the `contract` flag become `mul.rn` and `add.rn`, which ptxas
    never fuses, so they round twice as eager's do.
    """
    _require_gpu(target)
    with (
        llvm_module.create_machine(_TRIPLE, target) as machine,
        llvm_module.parse(llvm_ir, machine) as module,
    ):
        link_libdevice(module)
        llvm_module.optimize(module, machine, vectorize=False)
        return _PACKED_SUM.sub(_BY_HALVES, str(machine.emit_assembly(module)))


def ptxas_for(target: Target) -> toolkit.Ptxas | None:
    """None if the target's kernels are left as PTX, for the driver to assemble."""
    return toolkit.ptxas_for(target.runs_on, target.cuda) if target.runs_on else None


def assemble(ptx: str, target: Target) -> bytes:
    """What a driver can load: a cubin, or where no ptxas fits, the PTX itself."""
    _require_gpu(target)
    if ptxas_for(target) is None:
        return ptx.encode() + b"\0"
    cubin, report = _run_ptxas(ptx, target)
    # Short of registers, ptxas may fall back to 32 of them and spill the rest: 25 times slower.
    if _spilled_bytes(report) > _MAX_SPILLED_BYTES or _may_be_wrong(cubin, report):
        cubin, report = _run_ptxas(_RESIDENT_BLOCKS.sub("", ptx), target, "--minnctapersm=1")
    for level in (1, 0):
        if not _may_be_wrong(cubin, report):
            break
        cubin, report = _run_ptxas(ptx, target, f"--opt-level={level}")
    return cubin


def _may_be_wrong(cubin: bytes, report: str) -> bool:
    """Of a value in a register's upper half, ptxas 12.9 and 13.4 can spill the lower half."""
    return bool(_spilled_bytes(report)) and spills_halves(cubin)


def _spilled_bytes(report: str) -> int:
    return max(map(int, re.findall(r"(\d+) bytes spill st", report)), default=0)


def _run_ptxas(ptx: str, target: Target, *options: str) -> tuple[bytes, str]:
    ptxas = ptxas_for(target)
    assert ptxas is not None
    command = [
        str(ptxas.path),
        f"--gpu-name={target.runs_on}",
        *["--generate-line-info"] * target.has_line_info,
        *options,
        "--verbose",
        "kernel.ptx",
        "-o",
        "kernel.cubin",
    ]
    with tempfile.TemporaryDirectory(prefix="mlc-") as folder:
        Path(folder, "kernel.ptx").write_text(ptx, encoding="utf-8")
        try:
            # Relative names keep the folder's random name out of the cubin and of messages.
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        except OSError as error:
            raise CompileError(f"cannot run {command[0]}: {error.strerror}") from None
        if result.returncode != 0:
            cause = result.stderr.strip() or f"exit status {result.returncode}"
            raise CompileError(f"ptxas cannot assemble the kernel for {target.runs_on}: {cause}")
        return Path(folder, "kernel.cubin").read_bytes(), result.stderr


def _require_gpu(target: Target) -> None:
    if not target.is_gpu:
        raise CompileError(f"PTX needs a GPU target, such as sm_90, but got {target.name!r}")

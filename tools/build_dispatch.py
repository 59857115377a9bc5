"""Compiles the runtime's dispatch loop, for each kind of host.

    python -m tools.build_dispatch

The objects are kept in the package, because a saved model runs without LLVM.
"""

from pathlib import Path

import llvmlite.binding as llvm

from torch_mlc.runtime import dispatch

FOLDER = Path(dispatch.__file__).parent
MACHINES = ("x86_64", "aarch64")


def compiled(machine_name: str) -> bytes:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = f"{machine_name}-unknown-linux-gnu"
    machine = llvm.Target.from_triple(triple).create_target_machine(reloc="pic", codemodel="small")
    header = f'target datalayout = "{machine.target_data}" target triple = "{triple}" '
    module = llvm.parse_assembly(header + (FOLDER / "loop.ll").read_text("utf-8"))
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # Vectors would bring tables of constants, and those need relocations.
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return bytes(machine.emit_object(module))


if __name__ == "__main__":
    for name in MACHINES:
        (FOLDER / f"loop.{name}.o").write_bytes(compiled(name))

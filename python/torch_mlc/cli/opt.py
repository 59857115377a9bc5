"""`mlc-opt`: runs our passes and upstream's over an MLIR file."""

import sys
from collections.abc import Sequence

from torch_mlc.cli.expectations import mismatches
from torch_mlc.cli.isolation import Progress, run_isolated
from torch_mlc.cli.opt_arguments import FLAGS, parse_arguments
from torch_mlc.cli.opt_driver import Driver
from torch_mlc.cli.output import write_outputs
from torch_mlc.cli.pass_list import build_passes
from torch_mlc.cli.source import SPLIT_MARKER, read_source
from torch_mlc.ir.context import mlir_context

_PROGRAM = "mlc-opt"


def main() -> int:
    return run_isolated(_PROGRAM, optimize)


def optimize(arguments: Sequence[str], progress: Progress) -> int:
    options = parse_arguments(arguments)
    with mlir_context(), progress.stage("the pass pipeline's parser"):
        passes = list(build_passes(options.pipeline, FLAGS, progress))
    driver = Driver(options, passes, progress)
    source = read_source(options.input)

    outputs = []
    failed = False
    for section in source.sections() if options.split_input_file else [source]:
        output, diagnostics = driver.process(section)
        outputs.append(output)
        if options.verify_diagnostics:
            diagnostics = list(mismatches(section, diagnostics))
        for diagnostic in diagnostics:
            diagnostic.report(source.name)
            failed |= diagnostic.severity == "error"

    if options.mlir_timing:
        print(driver.timings, file=sys.stderr)
    if failed:
        return 1
    write_outputs({options.output: (b"\n" + SPLIT_MARKER + b"\n").join(outputs)})
    return 0


if __name__ == "__main__":
    sys.exit(main())

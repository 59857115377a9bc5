"""`mlc-run --benchmark`: the time of each kernel and library call."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from torch_mlc.errors import CompileError
from torch_mlc.plan import Launch, LibraryCall, Plan


def made_up_arrays(plan: Plan) -> list[NDArray[np.generic]]:
    """Of typical sizes. Integers are zero, which is in range as an index."""
    import ml_dtypes  # noqa: F401  Gives NumPy its bfloat16.

    sizes = [plan.size_source(number).symbol.typical for number in range(plan.size_count)]
    generator, arrays = np.random.default_rng(0), []
    for position, spec in enumerate(plan.arguments):
        if spec is None:
            raise CompileError(f"argument {position} is no tensor, so it cannot be made up")
        shape = [size.evaluate(sizes) for size in spec.shape]
        numbers = generator.random(shape, np.float32) if "float" in spec.dtype else np.zeros(shape)
        arrays.append(np.asarray(numbers).astype(spec.dtype))
    return arrays


def time_table(plan: Plan, seconds: Sequence[float]) -> Iterator[str]:
    """Longest first. `seconds` has an entry for each step."""
    times: dict[str, list[float]] = defaultdict(list)
    for step, time in zip(plan.steps, seconds, strict=True):
        if isinstance(step, Launch | LibraryCall):
            times[step.kernel.name if isinstance(step, Launch) else step.function].append(time)
    yield f"{'total µs':>12} {'calls':>6} {'each µs':>12}  name\n"
    for name, own in sorted(times.items(), key=lambda item: -sum(item[1])):
        yield f"{1e6 * sum(own):12.1f} {len(own):6} {1e6 * fmean(own):12.1f}  {name}\n"
    yield f"{1e6 * sum(map(sum, times.values())):12.1f} {sum(map(len, times.values())):6}\n"

"""Torch's global flags that change what a library call gives. A graph keeps the choices that were
made when it was recorded, so it may be replayed only under the same flags."""

from collections.abc import Callable, Hashable

from torch_mlc.aten_facts import RECURRENT
from torch_mlc.plan import LibraryCall, Plan
from torch_mlc.torch_private import flags

# Convolutions and attention may fall back on cuBLAS too.
_FOR_ANY_CALL = flags.deterministic_algorithms, flags.matmul_precision
_FOR_CONVOLUTIONS = flags.cudnn_enabled, flags.cudnn_deterministic, flags.convolution_precision
_FOR_RECURRENT_LAYERS = flags.cudnn_enabled, flags.recurrent_precision


def setting_readers(plan: Plan) -> list[Callable[[], Hashable]]:
    """Only for the flags that bear on the plan, since they are read at every call."""
    calls = [step for step in plan.steps if isinstance(step, LibraryCall)]
    dtypes = {spec.dtype for call in calls for _, spec in call.outputs if spec}
    groups = (
        (_FOR_ANY_CALL, calls),
        (flags.CUBLAS_16_BIT, dtypes & {"float16", "bfloat16"}),
        (_FOR_CONVOLUTIONS, any("convolution" in call.function for call in calls)),
        (_FOR_RECURRENT_LAYERS, any(call.function in RECURRENT for call in calls)),
        (flags.ATTENTION_BACKENDS, any("attention" in call.function for call in calls)),
    )
    return [reader for readers, applies in groups if applies for reader in readers]

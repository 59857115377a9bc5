"""Has Dynamo trace one call of a model as one graph, without running it.

Dynamo gives guards, and bytecode that gathers the graph's arguments, calls it, replays the model's
effects on Python objects, and builds the result. `torch.compile` finds both through a hook on
Python's frames. Here they are kept and called directly, which costs less.
"""

import builtins
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_mlc.errors import CompileError
from torch_mlc.frontend.workarounds.aliasing import SharedStorage
from torch_mlc.frontend.workarounds.eager_strides import meaning_depends_on_strides
from torch_mlc.jit import backend as _  # noqa: F401  It readies Dynamo.
from torch_mlc.jit.direct.capture_errors import explained, refuse_unsuited_modules
from torch_mlc.jit.direct.dynamic_shapes import Dims, bound_sizes, drop_sizes, marked_dynamic
from torch_mlc.jit.direct.printing import printing_later
from torch_mlc.jit.direct.python_effects import lasting_effects
from torch_mlc.jit.functionalized import callable_of
from torch_mlc.jit.guards import WEIGHT_CHANGED, skipped_arguments, tighten_guards
from torch_mlc.jit.own_backends import register_backend
from torch_mlc.jit.warm.late_tracing import traced
from torch_mlc.jit.warm.start import traced_or_cached
from torch_mlc.options import Options
from torch_mlc.torch_private.dynamo import (
    BackendCompilerFailed,
    Hooks,
    InstructionTranslator,
    TorchDynamoException,
    TorchPatcher,
    convert_frame,
    dynamo_config,
    error_on_graph_break,
    get_guard_fail_reason_helper,
)
from torch_mlc.torch_private.tensors import check_like
from torch_mlc.torch_private.tracing import disable_current_modes

# With these, Dynamo traces on where `torch.compile` would break the graph.
_BREAKLESS = dict.fromkeys(
    ("allow_rnn", "capture_dynamic_output_shape_ops", "capture_scalar_outputs"), True
)
_SETTINGS = {
    "allow_unspec_int_on_nn_module": True,  # A counter would otherwise compile at every call.
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "record_runtime_overhead": False,
    "replay_side_effects": True,
    "specialize_float": True,
    "suppress_errors": False,
}


class Call(NamedTuple):
    """`tensors` are those among the arguments."""

    tensors: Sequence[torch.Tensor]
    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def scope(self) -> dict[str, Any]:
        tensors, model, args, kwargs = self
        return {"tensors": tensors, "model": model, "args": args, "kwargs": kwargs}


def _entry(tensors: Any, model: Any, args: Any, kwargs: Any) -> Any:
    # These dead ops make the graph exist, and take each of the call's tensors, first and in order.
    torch.empty(0)
    for tensor in tensors:
        tensor.detach()
    return model(*args, **kwargs)


class OtherArguments(Exception):
    """The graph's arguments differ in a way that the guards do not see. Nothing has run."""


def _turn_back(*arguments: Any) -> None:
    raise OtherArguments


class _Stop(Exception):
    pass


class Capture:
    """`dims` are for the call's tensors, and `numbers` names the ints that may change, as Dynamo
    would. Captures of one `family` learn from each other which sizes and ints of the model's own
    state change."""

    def __init__(
        self,
        call: Call,
        options: Options,
        dims: Sequence[Dims],
        numbers: Sequence[str],
        family: int,
        may_be_cached: bool = True,
        is_whole: bool = True,
    ) -> None:
        def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            output = InstructionTranslator.current_tx().output
            tighten_guards(checks_weights=False)
            bound_sizes(module.graph, inputs, call.tensors, dims)
            if not torch.is_grad_enabled():  # A backward graph needs the sizes as arguments.
                inputs = drop_sizes(module, inputs)
            self._skipped = skipped_arguments(module.graph)
            self.by_strides = meaning_depends_on_strides(module.graph)
            self.program = (traced_or_cached if may_be_cached else traced)(module, inputs, options)
            self.effects, self.shape_env = lasting_effects(output), output.shape_env
            self.ordered = {source.name for source in output.guard_on_key_order}
            self._draws = bool(output.random_calls)
            self.result_count = len(module.graph.output_node().args[0])  # type: ignore[arg-type]
            self._graph_name = module.meta["backend_id"]
            self._storage = SharedStorage(inputs, self.program.mutated)
            self._graph = callable_of(self.program, inputs, _turn_back)
            return _turn_back  # Dynamo wraps this, so `with_graph` puts the real one there.

        def keep_identities(guards: Any) -> None:
            """Such a guard compares addresses, so another object must not take the address."""
            matched = (g for g in guards if "ID_MATCH" in (g.guard_types or ()) and g.obj_weakref)
            self._identities = [guard.obj_weakref() for guard in matched]

        refuse_unsuited_modules(call.model)
        register_backend(backend, library_calls=options.library_calls)
        self._globals = {"__builtins__": builtins, "__name__": __name__, "torch": torch}
        frame = SimpleNamespace(
            f_code=_entry.__code__.replace(co_name=f"call_{family}"),
            f_globals=self._globals,
            # Dynamo skips a frame in which it sees no tensor.
            f_locals=call.scope() | {"tensor": torch.empty(0, device="cpu")},
            f_builtins=vars(builtins),
            f_lasti=0,
            closure=(),
        )
        converter = convert_frame.convert_frame_assert(backend, one_graph=is_whole)
        convert = torch.compiler.disable(converter.__call__)
        try:
            with _tracing(numbers, is_whole), marked_dynamic(call.tensors, dims):
                found = convert(frame, None, Hooks(guard_export_fn=keep_identities), {})
        except BackendCompilerFailed as failure:
            if type(cause := failure.inner_exception) is RuntimeError:  # From AOTAutograd.
                raise CompileError(f"PyTorch cannot trace the model: {cause}") from cause
            raise cause from None
        except (TorchDynamoException, AssertionError) as failure:
            raise explained(failure) from failure
        if found.guarded_code is None:
            raise CompileError("Dynamo declined to trace the model; use torch.compile")
        self._code, self._guards = found.guarded_code.code, found.guarded_code.guard_manager
        self.accepts: Callable[[Mapping[str, Any]], bool] = self._guards.root.check
        if self._draws:  # From Python's `random`, before the graph: too early to turn back.
            self.accepts = lambda scope: self.serves(Call(**scope))
        self._has_weights = _weight_check(self.graph_arguments(call), self._skipped)
        self.run = self.with_graph(self._graph)
        if any(self._skipped):
            self.run = self.with_graph(_checked(self._graph, self._has_weights))

    def serves(self, call: Call) -> bool:
        if not self._guards.root.check(call.scope()):
            return False
        given = self.graph_arguments(call)
        return self._has_weights(given) and self._storage.is_as_traced(given)

    def with_graph(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        """A function of the fields of a `Call`, with another function in the graph's place."""
        return FunctionType(self._code, self._globals | {self._graph_name: graph})

    def graph_arguments(self, call: Call) -> list[Any]:
        """Stops before the graph, and so before any effect."""

        def stop(*arguments: Any) -> None:
            raise _Stop(*arguments)

        try:
            with same_random_numbers():
                self.with_graph(stop)(*call)
        except _Stop as stopped:
            return [*stopped.args]
        raise AssertionError("the bytecode does not call its graph")

    def objection(self, call: Call, names: Sequence[str]) -> str:
        """Why the guards refuse a call, whose tensors have these names."""
        text = get_guard_fail_reason_helper(self._guards, call.scope(), None, None)
        text = re.sub(r"^\S*: |\s+#.*", "", text.partition("\n")[0])
        text = re.sub(r"tensors\[(\d+)\]", lambda found: names[int(found[1])], text)
        if text or self._has_weights(self.graph_arguments(call)):
            return text or "a mutated argument overlaps the others differently"
        return WEIGHT_CHANGED


def _weight_check(examples: Sequence[Any], chosen: Sequence[bool]) -> Callable[[Any], bool]:
    check = check_like(compress(examples, chosen))
    return lambda arguments: check(*compress(arguments, chosen))


def _checked(graph: Callable[..., Any], check: Callable[[Any], bool]) -> Callable[..., Any]:
    return lambda *arguments: (graph if check(arguments) else _turn_back)(*arguments)


@contextmanager
def same_random_numbers() -> Iterator[None]:
    """Tracing a call of Python's `random` makes the call."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


@contextmanager
def _tracing(numbers: Sequence[str], is_whole: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(convert_frame.compile_lock)
        TorchPatcher.patch()
        stack.enter_context(dynamo_config.patch(_SETTINGS | (_BREAKLESS if is_whole else {})))
        sources: Any = torch.compiler.config
        stack.enter_context(sources.patch(dynamic_sources=",".join(numbers)))
        stack.enter_context(disable_current_modes())
        stack.enter_context(same_random_numbers())
        stack.enter_context(printing_later() if is_whole else error_on_graph_break(True))
        yield

"""When a program is recorded as CUDA graphs, and which recording a call may replay."""

import math
import operator
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch

from torch_mlc.capture_rules import reasons_not_captured
from torch_mlc.plan import FULL_ALIGNMENT, Launch, LibraryCall, Plan
from torch_mlc.runtime.addresses import Addresses
from torch_mlc.runtime.cuda.capture import CAPTURING, MemoryPool, has_pools, recorder_for
from torch_mlc.runtime.cuda.cards import share_of
from torch_mlc.runtime.cuda.driver import enter_context
from torch_mlc.runtime.cuda.library_settings import setting_readers
from torch_mlc.runtime.cuda.recording import Recording, record
from torch_mlc.runtime.cuda.segment_graphs import SegmentGraphs
from torch_mlc.runtime.dispatch.gpu import GpuKernel
from torch_mlc.runtime.program import Arena, Program
from torch_mlc.torch_private.cuda import current_device, current_stream, is_capturing

# One compiled layer may be called with the weights of each layer of a model in turn.
_MAX_RECORDINGS = 128
_MAX_STREAMS = 8
_SHARE_OF_MEMORY = 1 / 8
_WORTH_RELEASING = 16 << 20
# Of a slow host, and of a fast GPU.
_LAUNCH_SECONDS, _CALL_SECONDS, _BYTES_PER_SECOND = 10e-6, 100e-6, 4e12
_PER_THREAD_STREAM = 2  # One handle, but another stream in each thread.

_address, _strides = torch.Tensor.data_ptr, torch.Tensor.stride

_all_recordings: "weakref.WeakSet[_Recordings]" = weakref.WeakSet()
# A graph of the user's may use these programs' kernels and constants at any later time.
_captured_by_user: set[Program] = set()


class ReplayRules(NamedTuple):
    pays: bool
    """Whether to record the whole plan, with its arena."""
    pays_in_segments: bool
    has_calls: bool
    """Whether any library call is part of a graph."""
    settings: list[Callable[[], Hashable]]

    @staticmethod
    def of(plan: Plan) -> "ReplayRules":
        calls, launches = (
            sum(type(s) is kind for s in plan.steps) for kind in (LibraryCall, Launch)
        )
        has_calls = calls > len(reasons_not_captured(plan))
        pays = plan.may_replay and (launches > 2 or has_calls) and has_pools()
        in_segments = (
            not plan.may_replay and has_pools() and not any(p.is_in_arena for p in plan.places)
        )
        settings = setting_readers(plan) if has_calls else []
        return ReplayRules(pays, in_segments and _is_host_bound(plan), has_calls, settings)


def _is_host_bound(plan: Plan) -> bool:
    """Whether launching might take half as long as moving the plan's bytes does."""
    specs, host, moved = Addresses(plan).specs, 0.0, 0
    for step in plan.steps:
        if isinstance(step, Launch | LibraryCall):
            host += _LAUNCH_SECONDS if isinstance(step, Launch) else _CALL_SECONDS
            slots = (*step.operands, *dict(step.outputs))
            moved += sum(spec.bytes.hint for slot in slots if (spec := specs[slot]))
    return 2 * host > moved / _BYTES_PER_SECOND


class Replayer:
    """Runs a program on a GPU: by launching at first, and from graphs once its calls repeat."""

    def __init__(self, program: Program, rules: ReplayRules) -> None:
        self._program, self._rules, self._streams = program, rules, dict[int, _Recordings]()
        self._index, self._thread = program.device.index, threading.local()
        self._parts: dict[int, Program] = {}
        self._segments = SegmentGraphs(program, rules.settings) if rules.pays_in_segments else None

    def launch(self, arguments: Sequence[Any]) -> list[Any] | None:
        """As `replay`, for a program that is not recorded whole."""
        stream, program = current_stream(self._index), self._program
        if current_device() != self._index or (stream and is_capturing()):
            return None
        return self._launch(arguments, stream) if program.is_aligned(arguments) else None

    def _launch(self, arguments: Sequence[Any], stream: int) -> list[Any]:
        if stream and (share := share_of(self._index, stream)):
            return self._on_part_of_gpu(share).run(arguments)
        segments = self._segments
        if not segments or stream == _PER_THREAD_STREAM or not segments.lock.acquire(False):
            return self._program.run(arguments)
        try:
            enter_context(self._index)
            return segments.run(arguments, stream)
        finally:
            segments.lock.release()

    def _on_part_of_gpu(self, processors: int) -> Program:
        """It is never recorded, since a graph's kernels would run on all SMs."""
        if processors not in self._parts:
            program = Program(self._program.loaded, self._program.sizes)
            for kernel in program.launchers.values():
                assert isinstance(kernel, GpuKernel)
                kernel.fit_to(processors)
            self._parts[processors] = program
        return self._parts[processors]

    def replay(self, arguments: Sequence[Any], only_if_apart: bool = False) -> list[Any] | None:
        """The results if the call is like a recorded one, and otherwise None. It checks all that
        the plan assumes of addresses, so a caller may try it before anything else. That no written
        argument overlaps another is checked on request."""
        stream = current_stream(self._index)
        recordings = self._streams.get(stream)
        if (
            recordings is None
            or current_device() != getattr(self._thread, "device", None)
            or (stream and is_capturing())
            or not recordings.lock.acquire(False)
        ):
            return None
        try:
            moving = [*map(_address, compress(arguments, recordings.is_moving))]
            if (
                math.gcd(*compress(moving, compress(recordings.is_aligned, recordings.is_moving)))
                % FULL_ALIGNMENT
            ):
                return None
            recording = recordings.known.get(recordings.key(arguments))
            if not recording or (only_if_apart and not recording.written.are_apart(moving)):
                return None
            return recording.replay(arguments, stream)
        finally:
            recordings.lock.release()

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        """The program's device must be the current one."""
        program, stream = self._program, current_stream(self._index)
        if stream and is_capturing():
            _captured_by_user.add(program)
            return program.run(arguments)
        is_whole_gpu = not (stream and share_of(self._index, stream))
        if self._rules.pays and stream != _PER_THREAD_STREAM and is_whole_gpu:
            enter_context(self._index)
            self._thread.device = self._index
            recordings = self._streams.get(stream)
            if recordings is None and len(self._streams) < _MAX_STREAMS:
                recordings = self._streams.setdefault(
                    stream, _Recordings(program, self._rules, stream)
                )
            # Recordings on one stream share memory, so their replays must not interleave.
            if recordings is not None and recordings.lock.acquire(False):
                try:
                    if recording := recordings.find(arguments):
                        return recording.replay(arguments, stream)
                    return program.run(arguments, arena=recordings.arena)
                finally:
                    recordings.lock.release()
        return self._launch(arguments, stream)


class _Recordings:
    """A program's recordings for one stream, by the addresses of the arguments that are fixed.

    An argument is taken to be fixed until it has moved twice. A parameter always is, and causes
    another recording when it moves.
    """

    def __init__(self, program: Program, rules: ReplayRules, stream: int) -> None:
        self.program, self.stream, self.lock = program, stream, threading.Lock()
        self.held_bytes = 0
        self._is_tensor = [spec is not None for spec in program.plan.arguments]
        self.is_aligned = [
            bool(s and s.alignment >= FULL_ALIGNMENT) for s in program.plan.arguments
        ]
        self._is_fixed, self._is_input = list(self._is_tensor), list(self._is_tensor)
        self.is_moving, self._is_unchecked = [False] * len(self._is_tensor), list(self._is_tensor)
        for slot in program.plan.guarded:
            self._is_unchecked[slot] = False
        # A fixed argument must outlive the whole replay, and these are to be freed during it.
        for slot in program.plan.released:
            self._is_fixed[slot], self.is_moving[slot] = False, self._is_tensor[slot]
        self._has_calls, self._settings = rules.has_calls, rules.settings
        self._reserved_at_first = rules.has_calls and torch.cuda.memory_reserved(program.device)
        self.known: dict[Hashable, Recording | None] = {}
        self._seen: dict[Hashable, None] = {}
        self._addresses: dict[int, int] = {}
        self._moves: Counter[int] = Counter()
        self._last_recorded: Hashable = None
        self.arena: Arena | None = None
        self._pool: MemoryPool | None = None

    def find(self, arguments: Sequence[Any]) -> Recording | None:
        key = self.key(arguments)
        if key in self.known:
            return self.known[key]
        has_moved = self._note_moves(arguments)
        key, thread = self.key(arguments), threading.get_ident()
        # Libraries set themselves up once in each thread, which they cannot do during a capture.
        call, but_for_addresses = (key, thread), (key[sum(self._is_fixed) :], thread)
        # A run without graphs would need memory beside theirs, so a mere move is recorded at once.
        if call not in self._seen and not (has_moved and but_for_addresses == self._last_recorded):
            _remember(self._seen, call, None)
            return None
        self._seen.pop(call, None)
        self._last_recorded = but_for_addresses
        _remember(self.known, key, self._record(arguments))
        return self.known[key]

    def key(self, arguments: Sequence[Any]) -> tuple[Hashable, ...]:
        return (
            *map(_address, compress(arguments, self._is_fixed)),
            *map(_strides, compress(arguments, self._is_unchecked)),
            *map(operator.call, self._settings),
        )

    def _note_moves(self, arguments: Sequence[Any]) -> bool:
        """Whether an input that was taken to be fixed has moved, which each can do only twice."""
        if not self._addresses:
            self._is_input = [
                is_tensor and not isinstance(argument, torch.nn.Parameter)
                for is_tensor, argument in zip(self._is_tensor, arguments, strict=True)
            ]
        inputs = compress(enumerate(arguments), self._is_input)
        now = {slot: _address(argument) for slot, argument in inputs if self._is_fixed[slot]}
        moved = [slot for slot in now if self._addresses.get(slot, now[slot]) != now[slot]]
        self._addresses.update(now)
        for slot in moved:
            self._moves[slot] += 1
            if self._moves[slot] == 2:
                self._is_fixed[slot], self.is_moving[slot] = False, True
                self.known.clear()
        return bool(moved)

    def _record(self, arguments: Sequence[Any]) -> Recording | None:
        program, device = self.program, self.program.device
        tensors = compress(enumerate(arguments), self._is_tensor)
        if not all(program.layouts[slot].describes(tensor) for slot, tensor in tensors):
            return None
        moving = [slot for slot, is_fixed in enumerate(self._is_fixed) if not is_fixed]
        with CAPTURING, torch.no_grad():
            if not self._reserve_memory():
                return None
            assert self.arena is not None and self._pool is not None
            recorder = recorder_for(device, self.stream)
            before = torch.cuda.memory_reserved(device)
            try:
                if self._has_calls:
                    recorder.reserve_workspaces()
                    before = torch.cuda.memory_reserved(device)
                return record(program, arguments, moving, self.arena, recorder, self._pool)
            except RuntimeError as error:
                message = f"torch-mlc launches step by step, as it cannot record a graph: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
                return None
            finally:
                self.held_bytes += max(torch.cuda.memory_reserved(device) - before, 0)

    def _reserve_memory(self) -> bool:
        device = self.program.device
        held = sum(other.held_bytes for other in _all_recordings if other.program.device == device)
        wanted = 0 if self._pool else self.program.arena_bytes
        if held + wanted > _SHARE_OF_MEMORY * torch.cuda.get_device_properties(device).total_memory:
            return False
        if self._pool is None:
            with torch.inference_mode(False):  # A later call may not be in inference mode.
                self.arena, self._pool = self.program.new_arena(), MemoryPool(device.index)
            self.held_bytes += wanted
            _all_recordings.add(self)
            self._release_first_calls_memory()
        return True

    def _release_first_calls_memory(self) -> None:
        """The arena has taken over the block that the first calls used for theirs. What libraries
        allocated in those calls is in torch's cache too, but a graph's pool cannot draw on that."""
        grown = torch.cuda.memory_reserved(self.program.device) - self._reserved_at_first
        if self._has_calls and grown >= _WORTH_RELEASING:
            torch.cuda.empty_cache()


def _remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(table) >= _MAX_RECORDINGS:
        del table[next(iter(table))]
    table[key] = value

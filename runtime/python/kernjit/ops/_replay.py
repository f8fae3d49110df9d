"""Repeats the launches that a function made, without the Python that led to them."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import _native
from .._runtime import dependents
from ._call import MOST_CALLS, Call, launch_call, modes_are_on, watcher
from ._gate import is_traced
from ._spec import Tensors

Results = tuple[Any, ...]  # Each a Tensor or None.
Function = Callable[[Any, Tensors], Results]
_Place = str | int  # Of a tensor: the name of an input, or the number of one that a launch made.


class _Step(NamedTuple):
    call: Call
    reads: dict[str, _Place]
    writes: dict[str, _Place]
    frees: set[_Place]


class _Tape(NamedTuple):
    steps: list[_Step]
    results: list[_Place | None]


# None where the function cannot be replayed.
_tapes: dict[tuple[Function, Hashable, bytes], _Tape | None] = {}
dependents.append(_tapes)


class _Recorder:
    def __init__(self, inputs: Tensors) -> None:
        given = {tensor: name for name, tensor in inputs.items() if tensor is not None}
        self.places = WeakIdKeyDictionary(given)
        self.inputs_differ = len(given) == sum(tensor is not None for tensor in inputs.values())
        self.steps: list[_Step] = []
        self.made = 0
        self.is_whole = True

    def place_of(self, tensor: Tensor) -> _Place:
        self.is_whole &= tensor in self.places  # Else PyTorch made it, in a way that the tape lacks.
        place: _Place = self.places.get(tensor)
        return place

    def __call__(self, call: Call, tensors: Tensors) -> None:
        writes: dict[str, _Place] = {}
        for name, *_ in call.allocations:
            self.made += 1
            writes[name] = self.places[tensors[name]] = self.made
        reads = {
            name: self.place_of(t) for name, t in tensors.items() if t is not None and name not in writes
        }
        self.steps.append(_Step(call, reads, writes, set()))

    def tape(self, results: Results) -> _Tape | None:
        places = [None if result is None else self.place_of(result) for result in results]
        needed = set(places)
        for step in reversed(self.steps):
            step.frees.update({*step.reads.values(), *step.writes.values()} - needed)
            needed |= step.frees
        return _Tape(self.steps, places) if self.is_whole else None


def _record(key: tuple[Function, Hashable, bytes], inputs: Tensors) -> Results:
    recorder = _Recorder(inputs)
    token = watcher.set(recorder)
    try:
        results = key[0](key[1], inputs)
    finally:
        watcher.reset(token)
    if len(_tapes) >= MOST_CALLS:
        _tapes.clear()
    if recorder.inputs_differ:  # Else the tape could name one input for another.
        _tapes[key] = recorder.tape(results)
    return results


def replayed(function: Function, options: Hashable, inputs: Tensors) -> Results:
    """`function(options, inputs)`, which may have no effect but its launches, and read no tensor's values.

    It takes `inputs` over, so that each tensor can be freed after its last launch.
    """
    if is_traced() or modes_are_on():
        return function(options, inputs)
    try:
        key = (function, options, _native.signature(inputs))
    except _native.NotInMemory:
        return function(options, inputs)
    tape = _tapes.get(key)
    if tape is None:
        return function(options, inputs) if key in _tapes else _record(key, inputs)
    held: dict[Any, Any] = inputs
    for call, reads, writes, frees in tape.steps:
        tensors = {name: held[place] for name, place in reads.items()}
        launch_call(call, tensors)
        for name, place in writes.items():
            held[place] = tensors[name]
        for place in frees:
            del held[place]
    return tuple(map(held.get, tape.results))

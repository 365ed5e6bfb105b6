"""Records the torch operations of one call, and builds a NumPy program that repeats them."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .numpy_ops import OPERATIONS, VIEWS


class Slot(NamedTuple):
    """Stands for a tensor: its place among all those that a call has met."""

    place: int


class Step(NamedTuple):
    operation: Any
    arguments: list[Any]  # plain values, slots, and lists of either
    options: dict[str, Any]
    results: Slot | list[Slot] | None


class Trace(TorchDispatchMode):
    """Within `with Trace(inputs)`, operations run as usual and are noted."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.input_count, self.tensors = len(inputs), list(inputs)
        self.places = {id(tensor): place for place, tensor in enumerate(inputs)}
        self.steps: list[Step] = []
        self.outsiders: dict[int, Tensor] = {}  # weights, and whatever else the call did not make, by place
        self.overwritten: list[tuple[Tensor, Tensor]] = []  # each tensor that was changed in place, and what it held

    def __torch_dispatch__(self, operation: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        if operation._schema.is_mutable and isinstance(arguments[0], Tensor):
            self.overwritten.append((arguments[0], arguments[0].clone()))
        slots = self.read(arguments)
        results = operation(*arguments, **options or {})
        self.steps.append(Step(operation, slots, options or {}, self.write(results)))
        return results

    def read(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.read(part) for part in value]
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self.places:
            self.outsiders[self.write(value).place] = value
        return Slot(self.places[id(value)])

    def write(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.write(part) for part in value]
        if not isinstance(value, Tensor):
            return None
        self.places[id(value)] = len(self.tensors)
        self.tensors.append(value)  # which also keeps its id from being used again
        return Slot(len(self.tensors) - 1)

    def can_repeat(self) -> bool:
        return all(step.operation in OPERATIONS for step in self.steps)

    def is_like(self, other: "Trace") -> bool:
        """Whether both did the same operations, with the same numbers, on the same weights."""
        return self.steps == other.steps and [*map(id, self.outsiders.values())] == [*map(id, other.outsiders.values())]

    def undo(self) -> list[tuple[Tensor, Tensor]]:
        """Take back what the call wrote into inputs and outsiders. Returns each such tensor, and what it had become."""
        lasting = [*self.tensors[: self.input_count], *self.outsiders.values()]
        memories = {tensor.untyped_storage().data_ptr() for tensor in lasting} if self.overwritten else set()
        writes = [pair for pair in self.overwritten if pair[0].untyped_storage().data_ptr() in memories]
        outcomes = [(tensor.detach(), tensor.detach().clone()) for tensor, _ in writes]
        for tensor, earlier in reversed(writes):
            tensor.detach().copy_(earlier)
        return outcomes


class Program:
    """A trace as a list of NumPy calls. Each takes its arguments from one list of values, and adds its result to it."""

    def __init__(self, trace: Trace, output: Slot) -> None:
        self.types = [torch.empty(0, dtype=tensor.dtype).numpy().dtype for tensor in trace.tensors]
        self.input_count, self.output = trace.input_count, output.place
        self.values: list[Any] = [None] * len(trace.tensors)  # constants follow these
        for place, tensor in trace.outsiders.items():
            self.values[place] = tensor.detach().numpy()  # a view, which follows every update
        self.calls: list[tuple[Callable[..., Any], Callable[[list[Any]], Any], int]] = []
        self.has_run = False
        for step in trace.steps:
            self.add_step(step)

    def add_step(self, step: Step) -> None:
        function = OPERATIONS[step.operation]
        function = partial(function, **step.options) if step.options else function
        places = [self.place_of(argument) for argument in step.arguments]
        if isinstance(step.results, list):
            parts = self.add_call(function, places, self.new_place(None))
            for index, slot in enumerate(step.results):
                self.add_call(operator.itemgetter(index), [parts], slot.place)
        elif step.results is not None and step.operation in VIEWS and self.values[places[0]] is not None:
            self.values[step.results.place] = function(*[self.values[place] for place in places])
        elif step.results is not None:
            self.add_call(function, places, step.results.place)

    def place_of(self, argument: Any) -> int:
        if isinstance(argument, Slot):
            return argument.place
        if isinstance(argument, list) and any(isinstance(part, Slot) for part in argument):
            return self.add_call(lambda *parts: parts, [*map(self.place_of, argument)], self.new_place(None))
        return self.new_place(argument)

    def new_place(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def add_call(self, function: Callable[..., Any], places: list[int], result: int) -> int:
        # With one index, itemgetter would return the value itself, and not a sequence of it.
        gather = operator.itemgetter(*places if len(places) > 1 else [slice(places[0], places[0] + 1)])
        self.calls.append((function, gather, result))
        return result

    def __call__(self, arrays: Sequence[Any]) -> np.ndarray:
        values = self.values.copy()
        for place, array in enumerate(arrays):
            values[place] = np.asarray(array, self.types[place])
        if self.has_run:
            for function, gather, result in self.calls:
                values[result] = function(*gather(values))
        else:
            self.run_and_match_types(values)
        return np.array(values[self.output])  # a copy, since it may be a view of a weight

    def run_and_match_types(self, values: list[Any]) -> None:
        """NumPy promotes some types in another way than torch. Where it does, convert the result from now on."""
        self.has_run = True
        for index, (function, gather, result) in enumerate(self.calls):
            values[result] = function(*gather(values))
            if result < len(self.types) and values[result].dtype != self.types[result]:
                values[result] = np.asarray(values[result], self.types[result])
                self.calls[index] = (partial(converted, function, self.types[result]), gather, result)


def converted(function: Callable[..., Any], dtype: Any, *arguments: Any) -> np.ndarray:
    return np.asarray(function(*arguments), dtype)

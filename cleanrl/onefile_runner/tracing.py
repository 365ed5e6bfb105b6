"""Records the torch operations of one call."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class Trace(TorchDispatchMode):
    """Within `with Trace(inputs)`, operations run as usual and are noted."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.inputs = inputs
        self.calls: list[tuple[Any, Any, dict[str, Any], Any]] = []  # operation, arguments, options, result
        self.outline: list[Any] = []  # the same, with a name in the place of each tensor
        self.names = {id(tensor): f"input {place}" for place, tensor in enumerate(inputs)}
        self.outsiders: list[Tensor] = []  # weights, and whatever else the call used and did not make
        self.overwritten: list[tuple[Tensor, Tensor]] = []  # each tensor that was changed in place, and what it held

    def __torch_dispatch__(self, operation: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        if operation._schema.is_mutable and isinstance(arguments[0], Tensor):
            self.overwritten.append((arguments[0], arguments[0].clone()))
        self.outline.append([operation, self.named(arguments), self.named([*(options or {}).items()])])
        result = operation(*arguments, **options or {})
        for part in result if isinstance(result, list | tuple) else [result]:
            self.names.setdefault(id(part), f"result {len(self.names)}")
        self.calls.append((operation, arguments, options or {}, result))  # which also keeps each id in use
        return result

    def named(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.named(part) for part in value]
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self.names:
            self.names[id(value)] = f"outsider at {value.data_ptr()}"
            self.outsiders.append(value)
        return self.names[id(value)]

    def undo(self) -> list[tuple[Tensor, Tensor]]:
        """Take back what the call wrote into outsiders. Returns each such tensor, and what it had become."""
        memories = {tensor.untyped_storage().data_ptr() for tensor in self.outsiders} if self.overwritten else set()
        writes = [pair for pair in self.overwritten if pair[0].untyped_storage().data_ptr() in memories]
        outcomes = [(tensor.detach(), tensor.detach().clone()) for tensor, _ in writes]
        for tensor, earlier in reversed(writes):
            tensor.detach().copy_(earlier)
        return outcomes

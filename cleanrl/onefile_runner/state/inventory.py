"""Looks into a script's objects: which arrays they hold, and whether they have changed."""

import dataclasses
import itertools
import random
import sys
import sysconfig
import zlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from pathlib import PurePath
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from ..base.installed import is_installed

MOST_DEPTH = 12
MOST_ITEMS = 256  # at each end of a long list
MOST_NUMBERS = 2**22  # of a larger array only a sample is read
SIMPLE = (bool, int, float, complex, str, bytes, np.generic, PurePath, type(None))
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
OF_EVERY_MODULE = frozenset(vars(nn.Module()))
STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_machinery(value: Any) -> bool:
    """Whether this is code, an environment or a part of the runner, none of which is a script's state."""
    if isinstance(value, type | ModuleType | gym.Env | gym.vector.VectorEnv):
        return True
    return hasattr(type(value), "__get__") or type(value).__module__.startswith("onefile_runner.")


def is_own_class(kind: type) -> bool:
    """Whether it is the user's or a script's, and does not come from Python, an installed package or the runner."""
    package = kind.__module__.partition(".")[0]
    if package in sys.stdlib_module_names or package == "onefile_runner":
        return False
    module = sys.modules.get(kind.__module__)
    source = getattr(module, "__file__", None) or getattr(sys.modules.get(package), "__file__", None)
    if source is None:  # a notebook's, or a script's that was sent to a worker
        return True
    return not (is_installed(source) or source.startswith(STANDARD_LIBRARY))


def has_state(value: Any) -> bool:
    """Whether this is an optimizer, a scheduler, a module, a weight, a generator or a buffer, whoever wrote it."""
    kind = type(value)
    if isinstance(value, Tensor):
        return value.requires_grad and value.is_leaf
    if is_machinery(value) or isinstance(value, tuple):
        return False
    if hasattr(kind, "state_dict") or isinstance(value, GENERATORS) or kind.__name__.endswith("Buffer"):
        return True
    return (hasattr(value, "__dict__") or dataclasses.is_dataclass(value)) and is_own_class(kind)


def parts_of(value: Any) -> dict[str, Any]:
    """What a value holds directly, by the text that follows its name: `.attribute` or `[key]`."""
    parts: dict[str, Any] = {}
    if isinstance(value, dict):
        parts = {f"[{key!r}]": part for key, part in itertools.islice(value.items(), 2 * MOST_ITEMS)}
    elif isinstance(value, list | tuple | deque):
        places = {*range(len(value))[:MOST_ITEMS], *range(len(value))[-MOST_ITEMS:]}
        parts = {f"[{place}]": value[place] for place in sorted(places)}
    attributes = dict(getattr(value, "__dict__", {}))
    if dataclasses.is_dataclass(value) and not attributes:  # it has slots
        attributes = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
        attributes = {name: part for name, part in value.state_dict().items() if not name.startswith("_")}
    elif isinstance(value, nn.Module):
        attributes = {name: part for name, part in attributes.items() if name not in OF_EVERY_MODULE}
        lasting = {name: part for name, part in value._buffers.items() if name not in value._non_persistent_buffers_set}
        attributes |= value._parameters | lasting | value._modules
    return parts | {f".{name}": part for name, part in attributes.items()}


def contents(value: Any, left_out: Collection[int] = ()) -> Iterator[tuple[str, Any]]:
    """A value and all within it, each with the path to it. Objects whose `id` is `left_out` are not entered."""
    visited: dict[int, Any] = {}  # it keeps them alive, so that no id comes twice

    def visit(path: str, part: Any, depth: int) -> Iterator[tuple[str, Any]]:
        if isinstance(part, SIMPLE):
            yield path, part
        elif not (id(part) in visited or (depth and id(part) in left_out) or is_machinery(part)):
            yield path, part
            if depth < MOST_DEPTH and not isinstance(part, (np.ndarray, Tensor, *GENERATORS)):
                visited[id(part)] = part
                for name, inner in parts_of(part).items():
                    yield from visit(path + name, inner, depth + 1)

    return visit("", value, 0)


def array_checksum(array: np.ndarray | Tensor) -> int:
    if isinstance(array, Tensor):
        if array.layout != torch.strided or array.is_meta or nn.parameter.is_lazy(array):
            return 0
        array = array.detach()
    while (size := int(np.prod(array.shape))) > MOST_NUMBERS:
        if len(array) == 1:
            array = array[0]
        else:
            stride = min(len(array), 2 * size // MOST_NUMBERS)
            array = array[::stride]
    if isinstance(array, Tensor):
        array = (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)
    return 0 if array.dtype.hasobject else zlib.crc32(array.tobytes())


def summary(value: Any) -> Any:
    """What tells one state of a value from another, leaving aside the parts that `contents` goes on to."""
    if isinstance(value, np.ndarray | Tensor):
        return tuple(value.shape), array_checksum(value)
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState | torch.Generator):
        return [summary(part) for _, part in contents(value.get_state())]
    if type(value) is random.Random:
        return value.getstate()
    if isinstance(value, set) and len(value) <= MOST_ITEMS:
        return sorted(map(repr, value))
    if isinstance(value, dict | list | tuple | deque | set):
        return len(value)
    return value if isinstance(value, SIMPLE) else None


def summaries(value: Any, left_out: Collection[int] = ()) -> dict[str, str]:
    """A summary of each part of a value, by its path."""
    return {path: repr(summary(part)) for path, part in contents(value, left_out)}


def span(value: Any) -> tuple[int, int]:
    """The addresses between which an array lies."""
    if isinstance(value, np.ndarray):
        return np.lib.array_utils.byte_bounds(value)
    if isinstance(value, Tensor) and not (value.is_sparse or nn.parameter.is_lazy(value)):
        storage = value.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    return 0, 0


def is_view_of(value: Any, others: Iterable[Any]) -> bool:
    start, end = span(value)
    return start < end and any(low <= start and end <= high for low, high in map(span, others))


def as_bytes(value: Any) -> np.ndarray | None:
    """The memory of an array or of a tensor on the CPU, if it lies in one piece."""
    is_dense_tensor = type(value) is Tensor and value.layout == torch.strided
    if is_dense_tensor and value.is_cpu and value.is_contiguous():
        if value.numel() <= 1:
            return None
        flat = value.detach().reshape(-1)
        return flat.view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and value.flags.c_contiguous and value.dtype.kind in "biufc":
        return value.reshape(-1).view(np.uint8)
    return None

"""Takes nested spaces and their values apart, since each input and output of an ONNX graph is one named array."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def parts(space: spaces.Space) -> list[tuple[Any, spaces.Space]]:
    """The keys and spaces directly inside a Dict or Tuple, in the order in which Gymnasium flattens them."""
    return list(space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space))  # type: ignore[arg-type]


def leaves(space: spaces.Space, name: str) -> list[tuple[str, Any]]:
    """Each innermost space, with a name such as obs.arm.0."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [(name, space)]
    return [leaf for key, part in parts(space) for leaf in leaves(part, f"{name}.{key}")]


def split(space: spaces.Space, value: Any) -> list[np.ndarray]:
    """One observation or action as an array for each of `leaves`, with the type and shape that its space declares."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [np.array(value, space.dtype).reshape(space.shape or ())]
    return [array for key, part in parts(space) for array in split(part, value[key])]


def nest(space: spaces.Space, tensors: Iterator[Tensor]) -> Any:
    """The reverse of `split`. A Box becomes float32 unless it is a uint8 image, as in the scripts' `act`."""
    if isinstance(space, spaces.Dict):
        return {key: nest(part, tensors) for key, part in parts(space)}
    if isinstance(space, spaces.Tuple):
        return tuple(nest(part, tensors) for part in space)
    is_image = space.dtype == np.uint8 and len(space.shape or ()) >= 3
    return next(tensors).float() if isinstance(space, spaces.Box) and not is_image else next(tensors)


def batches(space: spaces.Space, name: str, values: list[Any]) -> dict[str, np.ndarray]:
    """All the values as one batch for each of `leaves`."""
    columns = zip(*[split(space, value) for value in values], strict=True)
    return {leaf: np.stack(column) for (leaf, _), column in zip(leaves(space, name), columns, strict=True)}

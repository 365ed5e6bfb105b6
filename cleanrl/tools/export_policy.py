"""Puts an agent behind the inputs of an ONNX graph, one for each array in a raw observation."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from cleanrl.tools.errors import BadInput
from cleanrl.tools.export_play import Steps

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def parts(space: spaces.Space) -> list[tuple[Any, spaces.Space]]:
    """The keys and spaces directly inside a Dict or Tuple, in the order in which Gymnasium flattens them."""
    return list(space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space))  # type: ignore[arg-type]


def leaves(space: spaces.Space, name: str = "obs") -> list[tuple[str, spaces.Space]]:
    """Each innermost space, with a name such as obs.arm.0."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [(name, space)]
    return [leaf for key, part in parts(space) for leaf in leaves(part, f"{name}.{key}")]


def split(space: spaces.Space, observation: Any) -> list[np.ndarray]:
    """One observation as an array for each of `leaves`, with the type and shape that its space declares."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [np.array(observation, space.dtype).reshape(space.shape or ())]
    return [array for key, part in parts(space) for array in split(part, observation[key])]


def nest(space: spaces.Space, tensors: Iterator[Tensor]) -> Any:
    """The reverse of `split`. A Box becomes float32, as it does in the scripts' `act`."""
    if isinstance(space, spaces.Dict):
        return {key: nest(part, tensors) for key, part in parts(space)}
    if isinstance(space, spaces.Tuple):
        return tuple(nest(part, tensors) for part in space)
    return next(tensors).float() if isinstance(space, spaces.Box) else next(tensors)


class Flatten(nn.Module):
    """`gymnasium.spaces.flatten` for a batch from one innermost space: (batch, *space.shape) -> (batch, flatdim)."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.size = int(np.prod(space.shape))
        self.is_one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        if self.is_one_hot:
            # Column i of the result says whether number positions[i] of the observation equals choices[i].
            counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
            starts = np.ravel(space.start).tolist()
            choices = [torch.arange(start, start + count) for start, count in zip(starts, counts, strict=True)]
            self.choices = nn.Buffer(torch.cat(choices))
            self.positions = nn.Buffer(torch.repeat_interleave(torch.tensor(counts)))

    def forward(self, obs: Tensor) -> Tensor:
        if not self.is_one_hot:
            return obs.float().reshape(-1, self.size)
        return (obs.long().reshape(-1, self.size).index_select(1, self.positions) == self.choices).float()


class Policy(nn.Module):
    """An agent behind the inputs of `space`. If `flatten`, they are joined into the one vector that it takes."""

    def __init__(self, agent: nn.Module, space: spaces.Space, flatten: bool, action_type: Any) -> None:
        super().__init__()
        self.agent, self.space = agent, space
        self.flatteners = nn.ModuleList([Flatten(leaf) for _, leaf in leaves(space)] if flatten else [])
        self.action_type = torch.from_numpy(np.empty(0, action_type)).dtype

    def forward(self, inputs: list[Tensor]) -> Tensor:
        if self.flatteners:
            obs = torch.cat([flatten(part) for flatten, part in zip(self.flatteners, inputs, strict=True)], dim=1)
        else:
            obs = nest(self.space, iter(inputs))
        return self.agent(obs).to(self.action_type)


def as_inputs(steps: Steps) -> dict[str, np.ndarray]:
    """All the observations as one batch for each input."""
    names = [name for name, _ in leaves(steps.observation_space)]
    rows = [split(steps.observation_space, observation) for observation in steps.observations]
    return {name: np.stack(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)}


def flattened(steps: Steps) -> np.ndarray:
    return np.array([spaces.flatten(steps.observation_space, obs) for obs in steps.observations], np.float32)


def make_policy(agent: nn.Module, seen: Steps, raw: Steps | None) -> tuple[Policy, dict[str, np.ndarray]]:
    """The policy on `raw`'s observations, and those as its inputs. `seen` has the same steps as the agent saw them.

    Flattening is the only work of a wrapper that the graph can take over, so play must show that there was no other.
    """
    mend = "pass --after-wrappers to export the agent alone, and do the wrappers' work in your own program"
    if raw is seen:
        mend = "encode them in the script's make_envs"
    if raw is None:
        raise BadInput(f"the script does not play one `gym.make` environment, so nothing counts as raw; {mend}")
    space = raw.observation_space
    for name, leaf in [*leaves(space), ("action", raw.action_space)]:
        if not isinstance(leaf, ARRAY_SPACES):
            raise BadInput(f"{name} is {leaf}, whose values are not arrays of numbers; {mend}")
    if len(dict(leaves(space))) < len(leaves(space)):
        raise BadInput(f"keys with dots give two parts of {space} the same name; {mend}")

    flatten = space != seen.observation_space
    is_vector = isinstance(seen.observation_space, spaces.Box) and len(seen.observation_space.shape) == 1
    if (flatten and not is_vector) or not np.array_equal(flattened(raw), flattened(seen)):
        raise BadInput(f"the script's wrappers do more to observations than flatten them; {mend}")
    if not np.array_equal(np.array(raw.actions), np.array(seen.actions, seen.action_space.dtype)):
        raise BadInput(f"the script's wrappers change the agent's actions; {mend}")
    return Policy(agent, space, flatten, seen.action_space.dtype), as_inputs(raw)

"""Plays a run's agent, noting each step both as the agent sees it and as the environment does."""

import contextlib
import copy
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import iterate

from cleanrl.tools.agents import LoadedRun, script_errors
from cleanrl.tools.errors import BadInput


@dataclass
class Steps:
    """Observations, one by one, and the action that answered each."""

    observation_space: gym.Space
    action_space: gym.Space
    observations: list[Any] = field(default_factory=list)
    actions: list[Any] = field(default_factory=list)


class Witness(gym.Wrapper):
    """Lies beneath all of a script's wrappers, and keeps the latest observation and action."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.latest_obs = copy.deepcopy(obs)
        return obs, info

    def step(self, action: Any) -> Any:
        self.latest_action = copy.deepcopy(action)
        obs, *outcome = self.env.step(action)
        self.latest_obs = copy.deepcopy(obs)
        return obs, *outcome


def make_witnessed_envs(loaded: LoadedRun) -> tuple[Any, Witness | None]:
    """Raw means what `gym.make` returns, with the wrappers that an environment is registered with and no others."""
    real_make, witnesses = gym.make, []

    def make(*words: Any, **keywords: Any) -> gym.Env:
        with mock.patch.object(gym, "make", real_make):  # an environment may be built from another
            witnesses.append(Witness(real_make(*words, **keywords)))
        return witnesses[-1]

    with mock.patch.object(gym, "make", make):
        envs = loaded.make_envs()
    return envs, witnesses[-1] if witnesses and envs.num_envs == 1 else None


def play(loaded: LoadedRun, count: int) -> tuple[Steps, Steps | None]:
    """`count` steps as the agent saw them, and raw. There are no raw ones unless the script calls `gym.make`."""
    envs, witness = make_witnessed_envs(loaded)
    with contextlib.closing(envs), script_errors(loaded.script):
        seen = Steps(envs.single_observation_space, envs.single_action_space)
        raw = Steps(witness.observation_space, witness.action_space) if witness else None
        obs, _ = envs.reset(seed=0)
        for _ in range(count):
            seen.observations += copy.deepcopy(list(iterate(envs.observation_space, obs)))
            actions, state = loaded.agent.act(obs, None)
            if state is not None:
                raise BadInput("this agent is recurrent, and export takes no state; play it from Python with load_run")
            seen.actions += list(np.array(actions))
            raw_obs = witness.latest_obs if witness else None
            obs, *_ = envs.step(actions)
            if raw and witness:
                raw.observations.append(raw_obs)
                raw.actions.append(witness.latest_action)
    return seen, raw

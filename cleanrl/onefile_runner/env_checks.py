"""Checks of what an environment returns, and of what a script's `make_envs` builds."""

import contextlib
import math
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from .errors import BadInput, require


class TidySteps(gym.Wrapper):
    """The innermost wrapper. It gives steps Gymnasium's types, and stops at a reward that is not finite."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        outcome = self.env.reset(seed=seed, options=options)
        is_pair = isinstance(outcome, tuple) and len(outcome) == 2
        require(is_pair, "--env-id: its reset must return (observation, info), as Gymnasium's do")
        obs, self.latest_info = outcome[0], dict(outcome[1] or {})
        return obs, self.latest_info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward = float(reward.item() if isinstance(reward, np.ndarray) else reward)
        if not math.isfinite(reward):
            raise FloatingPointError(f"the environment returned a reward of {reward} for the action {action}")
        self.latest_info = dict(info or ())  # a copy, since wrappers write to it and an environment may reuse it
        if "totals" in self.latest_info:  # the scripts' RecordEpisodeStatistics must find that key free
            self.latest_info["own_totals"] = self.latest_info.pop("totals")
        return obs, reward, bool(terminated), bool(truncated), self.latest_info


def require_finite(obs: Any) -> None:
    if isinstance(obs, np.ndarray):
        # The sum is the quickest look at a few numbers. It may also overflow, so it does not decide.
        is_suspect = obs.dtype.kind == "f" and (obs.size > 64 or not math.isfinite(sum(obs.ravel().tolist())))
        if is_suspect and not np.isfinite(obs).all():
            raise FloatingPointError(f"the environment returned an observation with {obs[~np.isfinite(obs)][0]}")
    elif isinstance(obs, dict):
        for part in obs.values():
            require_finite(part)


def require_declared_size(obs: Any, space: gym.Space) -> None:
    if isinstance(space, gym.spaces.Box):
        mend = "mend its observation_space"
        require(np.shape(obs) == space.shape, f"--env-id: it returned {np.size(obs)} numbers for {space}; {mend}")


@contextlib.contextmanager
def explaining_spaces() -> Iterator[None]:
    """Gymnasium fails in several ways on a space that it cannot flatten into one array."""
    try:
        yield
    except (NotImplementedError, ValueError) as error:
        place = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if place.parts[-3:-1] == ("gymnasium", "spaces") and place.name in ("utils.py", "space.py"):
            raise BadInput(f"--env-id: its observations have no fixed size ({error}); encode them") from None
        raise


def require_contract(envs: Any, args: Any) -> None:
    """What the loop takes for granted of `make_envs`. If it did not hold, the run would learn from wrong targets."""
    require(isinstance(envs, gym.vector.VectorEnv), "make_envs must return a Gymnasium vector environment")
    mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
    require(
        mode == gym.vector.AutoresetMode.SAME_STEP,
        'make_envs must reset an environment within the step that ends it; pass autoreset_mode="SameStep"',
    )
    require(getattr(envs.unwrapped, "copy", True), "make_envs must give new observations at each step; pass copy=True")
    players = envs.num_envs * math.prod(envs.single_action_space.shape or ())  # in self-play, --num-envs counts them
    require(
        args.num_envs in (envs.num_envs, players),
        f"make_envs built {envs.num_envs} environments and --num-envs is {args.num_envs}; build args.num_envs",
    )
    if is_gymnasiums(envs) and not has_statistics_wrapper(envs) and not is_recorded(envs):
        require(
            all(envs.unwrapped.call("has_wrapper_attr", "_stats_key")),
            "make_envs must report episodes; wrap each environment in gym.wrappers.RecordEpisodeStatistics",
        )
        keys = set(envs.unwrapped.call("_stats_key"))
        require(keys in ({"episode"}, {"totals"}), f"make_envs reports episodes as {keys}; leave out stats_key")


def is_gymnasiums(envs: Any) -> bool:
    """Whether single environments lie beneath `envs`, as they do not in EnvPool."""
    return isinstance(envs.unwrapped, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)


def is_recorded(envs: Any) -> bool:
    return is_gymnasiums(envs) and all(envs.unwrapped.call("has_wrapper_attr", "recording"))


def has_statistics_wrapper(envs: Any) -> bool:
    if isinstance(envs, gym.wrappers.vector.RecordEpisodeStatistics):
        return True
    return isinstance(envs, gym.vector.VectorWrapper) and has_statistics_wrapper(envs.env)

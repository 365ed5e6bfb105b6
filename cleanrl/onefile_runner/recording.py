"""Records environments' actions, so that a new process can play back to where a checkpoint was taken.

Pickling would not do: MuJoCo and Atari environments unpickle, without complaint, as new ones.
"""

import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from .env_checks import explaining_spaces, is_recorded, require_declared_size, require_finite
from .errors import require
from .signals import ignore_stop_signals

MAX_BYTES = 2**22  # of one game's actions; one that never ends must not fill the memory


@dataclass
class Game:
    """What is played from a fresh start to a logged return. With several lives, that is several episodes."""

    first_episode: int
    actions: bytearray = field(default_factory=bytearray)


class Recorder(gym.Wrapper):
    """Lies around a script's `Episodes`. It keeps two games, to have something to compare just after a reset."""

    env: Any

    def __init__(self, env: gym.Env, index: int) -> None:
        super().__init__(env)
        self.index, self.action_dtype = index, env.action_space.dtype
        self.forget()

    def forget(self) -> None:
        self.games: list[Game] = []
        self.is_game_over, self.last_return, self.last_reward = True, 0.0, 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if options and "recordings" in options:
            return self.replay(options["recordings"][self.index])
        if seed is not None:
            self.forget()
        self.obs, info = self.env.reset(seed=seed, options=options)
        require_declared_size(self.obs, self.observation_space)
        require_finite(self.obs)
        if self.is_game_over:
            self.games, self.is_game_over = [*self.games[-1:], Game(self.env.episode)], False
        return self.obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        actions = self.games[-1].actions
        if len(actions) < MAX_BYTES:
            actions += np.asarray(action, self.action_dtype).tobytes()
        self.obs, self.last_reward, terminated, truncated, info = self.env.step(action)
        require_finite(self.obs)
        if (terminated or truncated) and isinstance(info.get("episode"), dict):
            self.is_game_over, self.last_return = True, info["episode"]["r"]
        return self.obs, self.last_reward, terminated, truncated, info

    def recording(self) -> dict[str, Any]:
        checksum = zlib.crc32(np.asarray(gym.spaces.flatten(self.observation_space, self.obs)).tobytes())
        so_far = self.get_wrapper_attr("episode_returns")
        return {
            "seed": self.env.seed,
            "episodes": [self.games[0].first_episode, self.env.episode],
            "actions": b"".join(game.actions for game in self.games).hex(),
            # The task's own returns, and a reward as the wrappers left it, which shows any statistics that they keep.
            "outcome": [checksum, self.last_return, float(so_far), float(np.sum(self.last_reward))],
        }

    def begin_at(self, seed: int, episode: int) -> tuple[Any, dict[str, Any]]:
        self.forget()
        self.env.seed, self.env.episode = seed, episode - 1
        return self.reset()

    def replay(self, recording: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Play a recording again. If that leads somewhere else, start a new episode."""
        first_episode, last_episode = recording["episodes"]
        self.begin_at(recording["seed"], first_episode)
        actions = np.frombuffer(bytes.fromhex(recording["actions"]), self.action_dtype)
        for action in actions.reshape(-1, *self.action_space.shape or ()):
            _, _, terminated, truncated, _ = self.step(action)
            if terminated or truncated:
                self.reset()
        if self.recording() == recording:
            return self.obs, {"replayed": True}
        return self.begin_at(recording["seed"], last_episode + 1)


def record(builders: list[Callable[[], gym.Env]]) -> list[Callable[[], gym.Env]]:
    """Builders of the same environments, recorded."""
    return [partial(build_recorded, build, index, os.getpid()) for index, build in enumerate(builders)]


def build_recorded(build: Callable[[], gym.Env], index: int, main_process: int) -> gym.Env:
    if os.getpid() != main_process:  # a signal reaches every worker, and the main process needs them to save
        ignore_stop_signals()
    with explaining_spaces():
        env = build()
    mend = "wrap the task in gym.wrappers.RecordEpisodeStatistics"
    require(env.has_wrapper_attr("episode_returns"), f"make_envs must add up each episode's rewards; {mend}")
    return Recorder(env, index)


def recordings_of(envs: Any) -> Any:
    return envs.unwrapped.call("recording") if is_recorded(envs) else None


def play_back(envs: Any, recordings: Any, seeds: list[int]) -> tuple[Any, Any]:
    """The observations to go on from, and which environments are back where they were.

    Those that were not recorded start afresh, on a hash of `seeds`, so as not to repeat the run's first episodes.
    """
    if recordings is None or not is_recorded(envs):
        return envs.reset(seed=np.random.SeedSequence(seeds).generate_state(1).item() >> 1)[0], False
    obs, info = envs.reset(options={"recordings": recordings})
    return obs, info.get("replayed", False)

"""Finds out whether two instances of a user's own task can be open at once, by playing throwaway ones for a few steps.

Instances that share a simulator move each other's world, and a run on them would silently learn nothing.
"""

import contextlib
import copy
import itertools
import os
import random
import sys
import time
from collections.abc import Iterator
from importlib.machinery import PathFinder
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence

from ..base.extra_flags import extra_flag, last_step
from ..base.generators import keeping_random_state
from ..base.importing import search_path
from ..base.installed import is_installed
from ..base.isolation import in_isolation
from ..errors import BadInput, flag
from .env_checks import is_gymnasiums
from .finding import registered
from .kinds.batched import names_a_batched_task

PROBED_STEPS = 32
SECONDS_OF_PLAY = 3  # a slow simulator plays fewer steps
SECONDS_IN_ALL = 90  # after which the run starts without an answer


class Conflict(NamedTuple):
    cause: str
    is_silent: bool = False  # whether a run would go on, and learn from wrong steps
    can_reopen: bool = True

    def flags(self, args: Any) -> dict[str, int]:
        """Those that keep a run to one instance."""
        counts = {name: 1 for name in ["num_seeds", "num_envs"] if name in vars(args)}
        return counts | {"eval_frequency" if self.can_reopen else "eval_episodes": 0}


def require_separate_instances(names: dict[str, Any], args: Any) -> None:
    """Refuse a new run that would open instances which get in each other's way. `names` are the script's globals."""
    may_act = extra_flag(args, "replay_actions")  # a robot must get no action but those of training
    is_first_rank = os.environ.get("RANK", "0") == "0"
    if not (may_act and is_first_rank and opens_several(args)):
        return
    conflict = find_conflict(names, args)
    plays_in_training = "num_envs" in vars(args)
    if conflict and (plays_in_training or not conflict.is_silent):
        flags = " ".join(f"{flag(name)} {value}" for name, value in conflict.flags(args).items())
        raise BadInput(f"--env-id {args.env_id}: {conflict.cause}; keep to one instance with {flags}")


def opens_several(args: Any) -> bool:
    """Whether this process would have two single instances open at once."""
    if args.async_envs or extra_flag(args, "batched_envs"):
        return False
    evaluates_meanwhile = args.eval_episodes and 0 < args.eval_frequency <= last_step(args)
    return bool(evaluates_meanwhile) or args.num_envs * getattr(args, "num_seeds", 1) > 1


def is_users_own(env_id: str) -> bool:
    """Imports nothing, since a module may draw random numbers as it is imported."""
    module, _, name = env_id.rpartition(":")
    if not module and (spec := registered(name)):
        creator = spec.entry_point
        module = creator.partition(":")[0] if isinstance(creator, str) else getattr(creator, "__module__", "")
    package = module.partition(".")[0]
    if package in ("", "cleanrl", "onefile_runner"):
        return False
    if package in sys.modules:
        source = getattr(sys.modules[package], "__file__", None)
    else:
        source = getattr(PathFinder.find_spec(package, search_path()), "origin", None)
    return not is_installed(source or "")


def find_conflict(names: dict[str, Any], args: Any) -> Conflict | None:
    """None also if there is no telling. A fault of the task is left for the run itself to meet."""
    is_self_play = "AllAgents" in names and args.declarations.takes_images  # its --num-envs counts players
    if is_self_play or not is_users_own(args.env_id):
        return None
    with keeping_random_state():
        return in_isolation(Probe(names, args).judge, SECONDS_IN_ALL)


class Probe:
    """Plays the script's untrained agent, which keeps to any mask."""

    def __init__(self, names: dict[str, Any], args: Any) -> None:
        self.names = names
        self.args = args
        self.agent: Any = None

    def judge(self) -> Conflict | None:
        with self.opened() as envs:
            if not is_gymnasiums(envs) or names_a_batched_task(self.args.env_id):
                return None
            self.agent = self.names["Agent"](self.args, envs).eval()
            deadline = time.monotonic() + SECONDS_OF_PLAY
            first = []
            for outcome in self.play(envs, seed=0):
                first.append(outcome)
                if len(first) > PROBED_STEPS or (len(first) > 2 and time.monotonic() > deadline):
                    break

        try:
            repeats_alone = self.repeats_alone(first)
        except Exception as error:
            return Conflict(f"it cannot be opened again once it has been closed ({error!r:.200})", can_reopen=False)

        try:
            repeats_beside_another = self.repeats_beside_another(first)
        except Exception as error:
            with self.opened() as envs:  # raises if the fault is not the other instance's
                list(itertools.islice(self.play(envs, seed=1), len(first)))
            return Conflict(f"it works alone, and fails while another instance is open ({error!r:.200})")

        # Noise may have repeated by chance, so it has to do so again.
        if repeats_alone and not repeats_beside_another and self.repeats_alone(first):
            cause = "it repeats its steps alone and not beside another instance, so its instances share a simulator"
            return Conflict(cause, is_silent=True)
        return None

    def opened(self) -> contextlib.closing:
        return contextlib.closing(self.names["make_envs"](self.args, evaluation=True))

    def repeats_alone(self, outcomes: list[Any]) -> bool:
        with self.opened() as envs:
            steps = self.play(envs, seed=0)
            return all(data_equivalence(next(steps), outcome, exact=True) for outcome in outcomes)

    def repeats_beside_another(self, outcomes: list[Any]) -> bool:
        with self.opened() as envs, self.opened() as others:
            steps = self.play(envs, seed=0)
            other_steps = self.play(others, seed=1)
            for outcome in outcomes:
                if not data_equivalence(next(steps), outcome, exact=True):
                    return False
                next(other_steps)
        return True

    def play(self, envs: Any, seed: int) -> Iterator[Any]:
        """The first observation, and then the outcome of each step."""
        obs, _ = envs.reset(seed=seed)
        yield copy.deepcopy(obs)
        state = None
        for step in itertools.count():
            seed_shared_generators(envs, 2 * step + seed)
            with torch.no_grad():
                actions, state = self.agent.act(obs, state)
            obs, reward, terminated, truncated, _ = envs.step(actions)
            if terminated[0] or truncated[0]:
                state = None
            yield copy.deepcopy((obs, reward, terminated, truncated))


def seed_shared_generators(envs: Any, seed: int) -> None:
    """Instances that only draw from the same random number generator train well together."""
    task = envs.unwrapped.envs[0].unwrapped
    for generator in [task.observation_space, task.action_space, np.random, random]:
        generator.seed(seed)
    torch.default_generator.manual_seed(seed)

"""A stand-in for an Atari game whose every frame is known, and how the tests run a script on a game."""

import itertools
from types import SimpleNamespace

import ale_py
import gymnasium as gym
import numpy as np

from catalog import scripts_where

ARCADE = "arcade:Arcade-v0"
REPLAY_SCRIPTS = ["dqn_atari", "c51_atari", "rainbow_atari", "sac_atari"]
ATARI_SCRIPTS = ["ppo_atari", "ppo_atari_lstm", *REPLAY_SCRIPTS]

every_atari_script = scripts_where(lambda script: script.name in ATARI_SCRIPTS)
every_replay_script = scripts_where(lambda script: script.name in REPLAY_SCRIPTS)


class Arcade(ale_py.AtariEnv):
    """Three lives. In each, FIRE serves a ball, which pays 7 in its 16th frame and is lost in its 24th.

    The screen's brightness is ten times the ball's age. The wrappers play a life's first 8 frames, so an agent takes
    four steps in it, from 80, 120, 160 and 200, and is paid for the second.
    """

    bonuses = itertools.count()

    def __init__(self, frameskip=1, last_frame=None, jammed=False, unrepeatable=False):
        self.observation_space = gym.spaces.Box(0, 255, (36, 36), np.uint8)
        self.action_space = gym.spaces.Discrete(3)
        self.ale = SimpleNamespace(lives=lambda: self.lives)
        self.last_frame, self.jammed, self.unrepeatable = last_frame, jammed, unrepeatable
        self.lives = self.games = 0

    def get_action_meanings(self):
        return ["NOOP", "FIRE", "RIGHT"]

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.lives, self.age, self.pressed, self.is_over = 3, 0, [], False
        self.games += 1
        return self.screen(), {}

    def step(self, action):
        assert not self.is_over, "a game that had ended was played on"
        self.pressed.append(action)
        self.age %= 24
        self.age += bool(self.age or (action == 1 and not self.jammed))
        self.lives -= self.age == 24
        self.is_over = self.lives == 0 or len(self.pressed) == self.last_frame
        pay = 7 + (next(self.bonuses) if self.unrepeatable else 0)
        return self.screen(), pay * (self.age == 16), self.is_over, False, {}

    def screen(self):
        return np.full((36, 36), 10 * self.age, np.uint8)


gym.register("Arcade-v0", entry_point=Arcade, kwargs={"frameskip": 1})


def game_flags(script, env_id=ARCADE, env_kwargs=None, **settings):
    """Settings for a run of 48 steps, in two environments, that learns a few times."""
    short = script.only_known(num_steps=12, num_minibatches=1, update_epochs=1, learning_starts=16, batch_size=4)
    short |= script.only_known(train_frequency=16, update_frequency=16, buffer_size=100)
    short |= {"env_id": env_id, "env_kwargs": env_kwargs or {}, "num_envs": 2, "total_timesteps": 48}
    return short | {"frame_stack": script.module.Args.frame_stack} | settings


def make_agent(module, **settings):
    """An agent for `Arcade`, which has three actions, and its flags."""
    args = module.Args(env_id=ARCADE, num_envs=1, **settings)
    return module.Agent(args, module.make_envs(args)), args

"""Small real runs and toy environments for the tests of `cleanrl enjoy`, `cleanrl export` and `load_run`."""

import contextlib
import functools
import io
import json
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from cleanrl.tools import cli
from cleanrl.tools.scripts import bundled_scripts, load_script

SCRIPTS = {path.stem: path for path in bundled_scripts()}
BUDGETS = {
    "ppo": "--total-timesteps 64 --num-envs 1 --num-steps 32 --update-epochs 1",
    "ppo_continuous_action": "--total-timesteps 64 --num-envs 1 --num-steps 32 --update-epochs 1 --num-minibatches 2",
    "dqn": "--total-timesteps 64 --learning-starts 32 --batch-size 8 --buffer-size 100",
    "sac_continuous_action": "--total-timesteps 40 --learning-starts 32 --batch-size 8 --buffer-size 100",
}


class Toy(gym.Env):
    """Ten steps of random observations, each paying a random reward. Its picture reddens with each step."""

    def __init__(self, observation_space=None, action_space=None, fps=20, render_mode=None, note=None):
        self.observation_space = observation_space or spaces.Box(-1, 1, (3,))
        self.action_space = action_space or spaces.Discrete(3)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), self.np_random.random(), self.steps == 10, False, {}

    def render(self):
        return np.full((33, 47, 3), [20 * self.steps, 100, 200], np.uint8)  # odd sizes, which H.264 refuses


def register(name, make):
    gym.registry.pop(f"{name}-v0", None)
    gym.register(f"{name}-v0", make)
    return f"{name}-v0"


@functools.cache
def bundled(name):
    return load_script(SCRIPTS[name])


def train(env_id, *flags, script="ppo", edits=None, folder="run"):
    """Train for a moment, on a bundled script or on a copy with `edits`, {old text: new text}."""
    module = bundled(script)
    if edits:
        Path("edited.py").write_bytes(SCRIPTS[script].read_bytes())
        edit(Path("edited.py"), edits)
        module = load_script("edited.py")
    words = [*BUDGETS[script].split(), "--env-id", env_id, "--run-dir", str(folder), "--eval-episodes", "3", *flags]
    with contextlib.redirect_stdout(io.StringIO()):
        assert module.main(words) == 0
    return Path(folder)


def edit(path, edits):
    text = path.read_text()
    for old, new in edits.items():
        assert old in text
        text = text.replace(old, new, 1)
    path.write_text(text)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def files_here():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refusal(capsys, *words):
    """The one line with which a command refuses, having changed nothing."""
    before = files_here()
    capsys.readouterr()
    assert cli.main([os.fspath(word) for word in words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert files_here() == before
    return line

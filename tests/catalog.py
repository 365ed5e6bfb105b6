"""Every bundled script, and how the tests drive one. A new script joins all the tests by being in cleanrl/."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest
import torch

from cleanrl.tools.check import tasks
from cleanrl.tools.check.trials import as_flags, quick_settings, takes_continuous_actions
from cleanrl.tools.run_folder import open_run
from cleanrl.tools.scripts import bundled_scripts

TESTS = Path(__file__).parent
ROOT = TESTS.parent


@dataclass
class Script:
    module: object

    @property
    def path(self):
        return Path(self.module.__file__)

    @property
    def name(self):
        return self.path.stem

    @cached_property
    def continuous(self):
        return takes_continuous_actions(self.module)

    def has(self, flag):
        return hasattr(self.module.Args, flag)

    def only_known(self, **settings):
        return {name: value for name, value in settings.items() if self.has(name)}

    def flags(self, env=tasks.Walk, kwargs=None, **settings):
        """A short run in the folder `run`. `env` is an id, or a Task, which gets this script's kind of action."""
        defaults = quick_settings(self.module) | self.only_known(num_steps=32, train_frequency=4, batch_size=32)
        defaults |= {"total_timesteps": 256, "run_dir": "run", "env_id": env, "env_kwargs": kwargs or {}}
        if not isinstance(env, str):
            defaults |= {"env_id": tasks.env_id(env), "env_kwargs": {"continuous": self.continuous, **(kwargs or {})}}
        return as_flags(defaults | settings)

    def main(self, *env_and_kwargs, **settings):
        """Run in this process, and return the exit status."""
        return self.module.main(self.flags(*env_and_kwargs, **settings))

    def train(self, *env_and_kwargs, **settings):
        assert self.main(*env_and_kwargs, **settings) == 0
        return Path(settings.get("run_dir", "run"))

    def launch(self, flags, variables=None, **options):
        """Start a real process, in a process group of its own."""
        environment = os.environ | {"PYTHONPATH": str(TESTS)} | (variables or {})
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, self.path, *flags]
        return subprocess.Popen(command, env=environment, start_new_session=True, **pipes | options)

    def load(self, run, weights="model.pt"):
        """A run's agent and flags."""
        args = self.module.Args(**open_run(run).args)
        agent = self.module.Agent(args, self.module.make_envs(args, evaluation=True))
        agent.load_state_dict(torch.load(run / weights, weights_only=True))
        return agent, args

    def value(self, agent, obs):
        """What the agent thinks an observation is worth. A new kind of critic needs a line here."""
        obs = torch.tensor([obs], dtype=torch.float32)
        if hasattr(agent, "q_network"):
            return agent.q_network(obs).max().item()
        if hasattr(agent, "critics"):
            actions, _ = agent.sample(obs, torch.zeros(1, agent.action_size))
            return agent.critics(obs, actions).mean().item()
        return agent.value(obs).item()


SCRIPTS = [Script(importlib.import_module(f"cleanrl.{path.stem}")) for path in bundled_scripts()]
BY_NAME = {script.name: script for script in SCRIPTS}


def scripts_where(condition):
    return pytest.mark.parametrize("script", [s for s in SCRIPTS if condition(s)], ids=lambda script: script.name)


def scripts_with(flag):
    return scripts_where(lambda script: script.has(flag))


every_script = scripts_where(lambda script: True)
# For what lies wholly in the bookkeeping and is slow to test; test_sync.py shows that the others have the same text.
one_script = scripts_where(lambda script: script.name == "ppo")
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler: apt install g++")


def logged(run, tag):
    return [row[tag] for row in open_run(run).metrics(tag)]


def result(run):
    return json.loads((run / "result.json").read_text())


def checkpoint(run):
    return torch.load(run / "checkpoint.pt", weights_only=True)


def contents(folder):
    """Every file's bytes, to show that nothing was changed."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def spy_on(monkeypatch, owner, name):
    """Record the arguments of each call, with tensors as they were at the time."""
    calls, original = [], getattr(owner, name)

    def recording(*arguments):
        calls.append([value.detach().clone() if torch.is_tensor(value) else value for value in arguments])
        return original(*arguments)

    monkeypatch.setattr(owner, name, recording)
    return calls

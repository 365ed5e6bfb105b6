"""What the tests of the scripts on EnvPool share: tiny tasks, a scripted agent, and a mark for Procgen's Qt."""

import importlib
import random

import numpy as np
import pytest
import torch

from cleanrl.tools.check.tasks import Task


def procgen_loads():
    try:
        return bool(importlib.import_module("envpool.procgen").ProcgenEnvSpec)
    except ImportError:
        return False


needs_procgen = pytest.mark.skipif(not procgen_loads(), reason="needs Qt 5: apt install libqt5gui5")


class Pressing(torch.nn.Module):
    """An agent that always presses one button, and keeps what it was shown."""

    def __init__(self, button):
        super().__init__()
        self.button, self.seen = button, []

    def act(self, obs, state):
        self.seen.append(obs)
        return np.array([self.button]), state


class NumberedSteps(Task):
    """Each step of an episode looks different. Instances take turns to be cut off after 5 and to terminate after 3."""

    instances = 0

    def __init__(self, continuous=False):
        super().__init__(6, continuous)
        self.length = (5, 3)[NumberedSteps.instances % 2]
        NumberedSteps.instances += 1

    def begin(self):
        self.count = 0
        return self.one_hot[0]

    def choose(self, choice):
        self.count += 1
        ended = self.count == self.length
        return self.one_hot[self.count], 1.0, ended and self.length == 3, ended and self.length == 5, {}


class Windfall(Task):
    """Each episode is one step, and pays a random amount."""

    def __init__(self, continuous=False):
        super().__init__(1, continuous)

    def begin(self):
        return self.one_hot[0]

    def choose(self, choice):
        return self.one_hot[0], self.np_random.uniform(0, 100), True, False, {}


class GlobalDice(NumberedSteps):
    """Its rewards come from the global generators, as those of a loosely written environment may."""

    def __init__(self, continuous=False):
        super().__init__(continuous)
        self.length = 5

    def choose(self, choice):
        obs, _, *rest = super().choose(choice)
        return obs, random.random() + np.random.random() + torch.rand(()).item(), *rest


class CombinationLock(Task):
    """Only the whole code pays, and a wrong digit ends the episode. Random play opens it once in 16,384 tries."""

    CODE = (1, 0, 0, 1, 1, 0, 1, 0, 0, 0, 1, 1, 0, 1)

    def __init__(self, continuous=False):
        super().__init__(len(self.CODE) + 1, continuous)

    def begin(self):
        self.digits = 0
        return self.one_hot[0]

    def choose(self, choice):
        if choice != self.CODE[self.digits]:
            return self.one_hot[0], 0.0, True, False, {}
        self.digits += 1
        is_open = self.digits == len(self.CODE)
        return self.one_hot[self.digits], float(is_open), is_open, False, {}

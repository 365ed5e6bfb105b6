"""Environments that each set one trap. Those with known best policies are in cleanrl/tools/check/tasks.py."""

import itertools
import os
import random
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from cleanrl.tools.check.tasks import Task


class Constant(Task):
    """The same observation and a reward of 1 at every step."""

    def __init__(self, continuous=False, length=5, terminated=False, truncated=True):
        super().__init__(1, continuous)
        self.length, self.ending = length, (terminated, truncated)

    def begin(self):
        self.time = 0
        return self.one_hot[0]

    def choose(self, choice):
        self.time += 1
        return self.one_hot[0], 1.0, *(self.ending if self.time == self.length else (False, False)), {}


class CutAtRandom(Constant):
    """A time limit that no memory can foresee."""

    def choose(self, choice):
        return self.one_hot[0], 1.0, False, bool(self.np_random.random() < 1 / self.length), {}


class Alternating(Task):
    """One-step episodes that pay 0, 100, 0, ... The observation shows which, and stays on show at the end."""

    def __init__(self, continuous=False):
        super().__init__(2, continuous)
        self.turn = 1

    def begin(self):
        self.turn = 1 - self.turn
        return self.one_hot[self.turn]

    def choose(self, choice):
        return self.one_hot[1], 100.0 * self.turn, True, False, {}


class Counter(Task):
    """The observation counts steps, in one array that is reused. Instances take turns to last 3 and 5 steps."""

    instances = 0

    def __init__(self, continuous=False):
        super().__init__(1, continuous)
        Counter.instances += 1
        self.length, self.count = (3, 5)[Counter.instances % 2], np.zeros(1, np.float32)

    def begin(self):
        self.count[0] = 0
        return self.count

    def choose(self, choice):
        self.count += 1
        ended = self.count[0] == self.length
        return self.count, 1.0, ended and self.length == 3, ended and self.length == 5, {}


class Showing(Constant):
    """Starts with the observation that it is given."""

    def __init__(self, obs, continuous=False):
        super().__init__(continuous)
        self.observation_space, self.obs = spaces.Box(-np.inf, np.inf, (len(obs),)), np.float32(obs)

    def begin(self):
        return self.obs


class Stepping(Constant):
    """Shows each of its five steps one-hot. As images, Counter's numbers would all look alike."""

    OBSERVATIONS = np.eye(6).tolist()

    def __init__(self, continuous=False):
        super().__init__(continuous)
        self.observation_space = spaces.Box(0, 1, (6,))

    def begin(self):
        self.time = 0
        return np.float32(self.OBSERVATIONS[0])

    def choose(self, choice):
        _, *rest = super().choose(choice)
        return np.float32(self.OBSERVATIONS[self.time]), *rest


class Lottery(Task):
    """Episodes of 1 or 100 steps, by chance, with observations near 1,000. The return depends on the policy."""

    def __init__(self, continuous=False):
        super().__init__(2, continuous)

    def begin(self):
        self.steps_left = self.np_random.choice([1, 100])
        return self.np_random.normal(1000, 1, 2)

    def choose(self, choice):
        self.steps_left -= 1
        return self.np_random.normal(1000, 1, 2), 1 + choice / 1000, self.steps_left == 0, False, {}


class Faulty(Constant):
    """Goes wrong at its 12th step."""

    def __init__(self, fault, continuous=False):
        super().__init__(continuous)
        self.fault, self.steps = fault, 0

    def choose(self, choice):
        obs, reward, *rest = super().choose(choice)
        self.steps += 1
        if self.steps == 12:
            if self.fault == "exception":
                raise KeyError("the user's own bug")
            obs = obs * np.inf if self.fault == "observation" else obs
            reward = {"reward": np.nan, "huge": 1e30}.get(self.fault, reward)
        return obs, reward, *rest


class Costly(Constant):
    """Reports a cost, as a number of another type at each step, beside entries that cannot be batched."""

    def __init__(self, continuous=False):
        super().__init__(continuous)
        self.info = {}  # one dict, which is reused

    def choose(self, choice):
        *outcome, _ = super().choose(choice)
        cost = [True, 1, np.float32(1.5), np.int64(2), 2.5][self.time - 1]
        anything = [None, "two", np.zeros(self.time), {"a": 1}, 3][self.np_random.integers(5)]
        self.info.update(cost=cost, name="mine", anything=anything, totals="mine too")
        self.info[7] = 7.0
        return *outcome, self.info


class Hidden(Constant):
    """Its observations depend on something that no seed reaches."""

    def choose(self, choice):
        _, *rest = super().choose(choice)
        return np.array([random.SystemRandom().random()]), *rest


class Curriculum(Constant):
    """Pays more with each episode. Just after a reset, nothing shows that. No checkpoint keeps its tuple."""

    episodes = ()

    def begin(self):
        self.episodes += ("begun",)
        return super().begin()

    def choose(self, choice):
        obs, _, *rest = super().choose(choice)
        return obs, float(len(self.episodes)), *rest


class Loose(gym.Env):
    """Breaks every convention that Gymnasium lets it break."""

    def __init__(self, continuous=False):
        self.observation_space = spaces.Box(0, 9, (3,), np.float64)
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.layout = np.random.rand()

    def reset(self, seed=None, options=None):
        self.time = 0
        self.state = [np.random.rand(), random.random(), self.observation_space.sample()[0]]
        return self.state, None

    def step(self, action):
        self.time += 1
        self.state[0] += self.layout * float(np.sum(action)) + self.np_random.normal()
        if isinstance(action, np.ndarray):
            action *= 0
        info = {"episode": "mine", "anything": [None, 1, "two", np.zeros(self.time)][self.time % 4]}
        return self.state, np.array([self.state[0]]), int(self.time == 7), None, info


OBSERVATION_SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "tuple": spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
    "nested": spaces.Dict(a=spaces.Dict(b=spaces.MultiBinary(2), c=spaces.MultiDiscrete([2, 3])), d=spaces.Discrete(2)),
    "float64": spaces.Box(-1, 1, (2,), np.float64),
    "scalar": spaces.Box(-1, 1, ()),
    "image": spaces.Box(0, 255, (4, 4, 3), np.uint8),
    "grey": spaces.Box(0, 255, (5, 40), np.uint8),
    "one channel": spaces.Box(0, 255, (90, 7, 1), np.uint8),
    "channels first": spaces.Box(0, 255, (3, 8, 8), np.uint8),
    "text": spaces.Sequence(spaces.Discrete(2)),
}
ACTION_SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "single": spaces.Discrete(1),
    "uneven": spaces.Box(np.float32([-1, 10]), np.float32([1, 20])),
    "float64": spaces.Box(0.7, 1.1, (2,), np.float64),  # float32 rounds both of these bounds outwards
    "matrix": spaces.Box(-2, 2, (2, 3)),
    "scalar": spaces.Box(-2, 2, ()),
    "narrow": spaces.Box(-0.1, 0.1, (1,)),
    "unit": spaces.Box(-1, 1, (1,)),
    "unbounded": spaces.Box(np.float32([-np.inf, 0]), np.float32([np.inf, np.inf])),
    "largest": spaces.Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (1,)),
    "integers": spaces.Box(0, 3, (2,), np.int64),
    "multi": spaces.MultiDiscrete([2, 2]),
}


class Misdeclared(Constant):
    """Declares whole numbers, and after its first step returns fractions."""

    def __init__(self, continuous=False):
        super().__init__(continuous)
        self.observation_space = spaces.Box(0, 9, (1,), np.int64)

    def begin(self):
        return np.int64(super().begin())

    def choose(self, choice):
        obs, *rest = super().choose(choice)
        return obs * 0.75, *rest


class Shapes(gym.Env):
    """Any pair of spaces. It refuses an action from outside its space, and remembers the others."""

    seen: ClassVar[list] = []

    def __init__(self, observations="float64", actions="discrete"):
        self.observation_space, self.action_space = OBSERVATION_SPACES[observations], ACTION_SPACES[actions]
        self.is_scored = actions in ("narrow", "unit")

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        Shapes.seen.append(action)
        self.time += 1
        reward = -abs(action[0] / self.action_space.high[0] - 0.5) if self.is_scored else 1.0
        return self.observation_space.sample(), reward, False, self.time == 4, {}


class Painted(Constant):
    """Draws frames of an odd size, and names no frame rate."""

    metadata: ClassVar[dict] = {"render_modes": ["rgb_array"]}

    def __init__(self, continuous=False, render_mode=None):
        super().__init__(continuous)
        self.render_mode = render_mode

    def render(self):
        frame = np.zeros((33, 47, 3), np.uint8)
        frame[:, : 8 * self.time + 8] = 255
        return frame


class Doomed(gym.Wrapper):
    """Another environment, which sends its process group the signal in $DOOM ("number,step") at that step."""

    def __init__(self, inner, **kwargs):
        super().__init__(gym.make(inner, **kwargs))
        self.number, self.last_step = map(int, os.environ.get("DOOM", "0,0").split(","))
        self.steps = itertools.count(1)  # in this process: a resume would bring back a plain number

    def step(self, action):
        if next(self.steps) == self.last_step:
            os.killpg(0, self.number)
        return super().step(action)


gym.register("Loose-v0", entry_point=Loose)
gym.register("Shapes-v0", entry_point=Shapes)
gym.register("Doomed-v0", entry_point=lambda **kwargs: Doomed(**kwargs))

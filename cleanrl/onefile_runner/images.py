"""Checks for scripts that learn from pixels: the packages that they need, and the tasks that they can take."""

from importlib import import_module
from typing import Any

import gymnasium as gym
import numpy as np

from .errors import require, require_package


def import_ale() -> Any:
    """`ale_py`, without the banner that it prints for each game."""
    require_package("ale_py", "ale-py", "Atari")
    ale_py = import_module("ale_py")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return ale_py


def require_images(env: gym.Env, other_observations: str, other_actions: str, shrinks: bool = True) -> None:
    """Refuse all but uint8 images with Discrete actions, and name the scripts that take the others."""
    space, actions, source = env.observation_space, env.action_space, f"--env-id {env_name(env)}".strip()
    shape = space.shape or ()
    require(
        space.dtype == np.uint8 and len(shape) >= 2 and shape[2:] in [(), (1,), (3,)],
        f"{source} shows {space} and this script needs uint8 images, (height, width) or (height, width, 1 or 3); "
        f"for other observations use {other_observations}",
    )
    require(
        isinstance(actions, gym.spaces.Discrete),
        f"{source} has {actions} actions and this script needs Discrete ones; use {other_actions}",
    )
    if shrinks:
        require_package("cv2", "opencv-python-headless", "shrinking images")


def env_name(env: gym.Env) -> str:
    spec = env.unwrapped.spec
    return spec.id if spec else ""

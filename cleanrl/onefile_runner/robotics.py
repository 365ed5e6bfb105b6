"""Loads Gymnasium-Robotics' tasks quietly, with one line for each way in which its installation can be wrong."""

import contextlib
import io
from typing import Any

import gymnasium as gym

from .errors import BadInput, require_package
from .loading import make

PREFIX = "gymnasium_robotics:"


def make_with_robotics(env_id: str, /, **env_kwargs: Any) -> gym.Env:
    """`make`, for an id that may be of that package."""
    if not env_id.startswith(PREFIX):
        return make(env_id, **env_kwargs)
    source = f"--env-id {env_id.removeprefix(PREFIX)}"
    require_package("gymnasium_robotics", "gymnasium-robotics", source)
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # its import prints a notice about other tasks
            return make(env_id, **env_kwargs)
    except AssertionError as error:
        if not str(error):  # its check of joint types, which newer versions of MuJoCo fail
            raise BadInput(f"{source} does not load on this MuJoCo: pip install 'mujoco<3.12'") from None
        raise

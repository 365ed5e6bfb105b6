"""`gym.make`, with one line for each mistake in the flags. A fault in the environment keeps its traceback."""

import contextlib
import ctypes.util
import importlib
import os
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym

from .env_checks import TidySteps
from .errors import BadInput, nearest, require, require_package


def make(env_id: str, /, **env_kwargs: Any) -> gym.Env:
    source = f"--env-id {env_id}"
    if "MUJOCO_GL" in os.environ or "render_mode" in env_kwargs:
        with contextlib.suppress(ImportError):  # torch.compile imports it, which crashes once OSMesa or EGL is loaded
            importlib.import_module("triton")
    module, name = import_env_module(env_id)
    versions = [spec for spec in gym.registry.values() if name in (spec.id, spec.id.rpartition("-v")[0])]
    if not versions:
        suggestion = env_id.removesuffix(name) + nearest(name, gym.registry)
        raise BadInput(f"{source} is not registered; did you mean {suggestion}?")
    entry_point = str(versions[-1].entry_point)
    is_gone = "mujoco_py" in entry_point or "pusher_v4" in entry_point
    require(not is_gone, f"{source} no longer runs in Gymnasium; use {versions[-1].name}-v5")
    if "mujoco" in entry_point or (module and sys.modules.get("mujoco")):
        prepare_mujoco(source, env_kwargs)
    require_a_count_as_limit(env_kwargs)
    try:
        with warnings.catch_warnings(), explaining_arguments(name, env_kwargs):
            # An older version is usually chosen on purpose, and video has a check of its own.
            warnings.filterwarnings("ignore", ".*(is out of date|possible render_modes)")
            env = gym.make(name, **{"disable_env_checker": True, **env_kwargs})
    except gym.error.DependencyNotInstalled as error:
        raise BadInput(f"{source} needs a package that is missing: {error}") from None
    robot: Any = env.unwrapped
    if hasattr(robot, "mujoco_renderer") and not {"camera_id", "camera_name"} & set(env_kwargs):
        with contextlib.suppress(KeyError):  # Gymnasium's camera stands still; a runner's model has one that follows
            robot.mujoco_renderer.camera_id = robot.model.camera("track").id
    return TidySteps(env)


def import_env_module(env_id: str) -> tuple[str, str]:
    """Split `module:Id-v0`, and import the module, if one is named, so that it can register the id."""
    source = f"--env-id {env_id}"
    module, _, name = env_id.rpartition(":")
    if module:
        require(all(map(str.isidentifier, module.split("."))), f"{source}: write module:Id-v0, with no folder or .py")
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            raise BadInput(f"{source}: there is no module {module}; install it, or run from its folder") from None
    return module, name


def require_a_count_as_limit(env_kwargs: dict[str, Any]) -> None:
    limit = env_kwargs.get("max_episode_steps", 1)
    require(isinstance(limit, int) and limit > 0, f"--env-kwargs: max_episode_steps is {limit}; make it a count")


@contextlib.contextmanager
def explaining_arguments(name: str, env_kwargs: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if unknown and unknown[1] in env_kwargs:
            raise BadInput(f"--env-kwargs: {name} takes no argument {unknown[1]!r}; leave it out") from None
        raise


def prepare_mujoco(source: str, env_kwargs: dict[str, Any]) -> None:
    require_package("mujoco", "'gymnasium[mujoco]'", source)
    is_headless = sys.platform == "linux" and not os.environ.get("DISPLAY")
    if is_headless and "MUJOCO_GL" not in os.environ and env_kwargs.get("render_mode") == "rgb_array":
        backends = [name.lower() for name in ["OSMesa", "EGL"] if ctypes.util.find_library(name)]
        require(backends, "video of MuJoCo with no display needs OSMesa or EGL: apt install libosmesa6")
        os.environ["MUJOCO_GL"] = backends[0]
    import mujoco

    # Left alone, MuJoCo writes its warnings to a file in the working directory.
    mujoco.set_mju_user_warning(lambda text: "deprecated" in text or warnings.warn(text, stacklevel=1))

"""The scripts run outside the checkout: copied alone, from a wheel and from a git URL."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import pytest

from catalog import BY_NAME, ROOT, every_script, result

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git: apt install git")


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.slow
@every_script
def test_a_script_copied_alone(script):
    shutil.copy(script.path, "mine.py")
    Path("cleanrl.py").write_text("raise ImportError('a script must not need the package')")
    env_id = "PointMaze_UMaze-v3" if script.form.with_goal else "Pendulum-v1" if script.continuous else "CartPole-v1"
    settings = {"env_id": "FrozenLake-v1" if script.tabular else env_id, "env_kwargs": {}, "total_timesteps": 256}
    if script.pixels or script.many_agents:
        settings = script.real_task()
    run(sys.executable, "mine.py", *script.flags(**settings))
    assert result(Path("run"))["global_step"] == settings["total_timesteps"]


def install(origin):
    """Install the project into site/. Returns a way to run a Python that sees it there, and not in this checkout."""
    source = Path("source").resolve()
    shutil.copytree(ROOT / "cleanrl", source / "cleanrl", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "benchmark/tuned", source / "benchmark/tuned")
    for name in ["pyproject.toml", "README.md", "LICENSE"]:
        shutil.copy(ROOT / name, source)
    pip, offline = [sys.executable, "-m", "pip"], ["--no-index", "--no-deps", "--no-build-isolation"]
    if origin == "wheel":
        run(*pip, "wheel", *offline, source)
        (requirement,) = Path().glob("*.whl")
    else:
        for step in [["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@b.test", "commit", "-m", "a"]]:
            run("git", *step, cwd=source)
        requirement = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--no-compile", "--target", "site", requirement)
    shutil.rmtree(source)

    # -S leaves out the .pth file by which an editable install would lend its runner.
    folders = [str(Path("site").resolve()), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    return partial(run, sys.executable, "-S", env=os.environ | {"PYTHONPATH": os.pathsep.join(folders)})


def assert_is_played(python, folder):
    played = python("site/bin/cleanrl", "enjoy", folder, "--episodes", "1")
    assert f"{result(Path(folder))['eval_returns'][0]:g}" in played


@pytest.mark.integration
def test_the_wheel_serves_a_copy_of_a_script_in_any_folder():
    python = install("wheel")
    assert not Path("site/cleanrl/onefile_runner").exists()  # a second copy would have a BadInput of its own
    Path("elsewhere").mkdir()
    shutil.copy("site/cleanrl/ppo.py", "elsewhere/mine.py")
    python("mine.py", *BY_NAME["ppo"].flags("CartPole-v1"), cwd="elsewhere")
    assert Path("elsewhere/run/checkpoint.pt").exists()  # which only the runner writes
    assert_is_played(python, "elsewhere/run")

    imports = "import inspect, onefile_runner; from cleanrl.ppo import Agent"
    places = python("-c", f"{imports}; print(inspect.getfile(onefile_runner)); print(inspect.getfile(Agent))")
    packages = [Path(place).parent for place in places.splitlines()]
    assert packages == [Path("site/onefile_runner").resolve(), Path("site/cleanrl").resolve()]


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=needs_git)])
def test_an_installed_script_trains(origin):
    python = install(origin)
    output = python("-m", "cleanrl.ppo", *BY_NAME["ppo"].flags("MountainCar-v0"))
    assert "--config site/cleanrl/tuned/ppo/MountainCar-v0.toml" in output
    assert re.search(r"Train further: .*site/cleanrl/ppo.py", output)
    assert_is_played(python, "run")

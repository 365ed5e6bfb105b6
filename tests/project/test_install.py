"""The scripts run outside the checkout: copied alone, from a wheel and from a git URL."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from catalog import BY_NAME, ROOT, every_script_but_quickly, result


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@every_script_but_quickly("ppo", "sac_continuous_action")
def test_a_script_copied_alone(script):
    shutil.copy(script.path, "mine.py")
    Path("cleanrl.py").write_text("raise ImportError('a script must not need the package')")
    env_id = "PointMaze_UMaze-v3" if script.form.with_goal else "Pendulum-v1" if script.continuous else "CartPole-v1"
    settings = {"env_id": env_id, "env_kwargs": {}, "total_timesteps": 256}
    if script.pixels or script.many_agents:
        settings = script.real_task()
    run(sys.executable, "mine.py", *script.flags(**settings))
    assert result(Path("run"))["global_step"] == settings["total_timesteps"]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_trains(origin):
    source = Path("source").resolve()
    shutil.copytree(ROOT / "cleanrl", source / "cleanrl", ignore=shutil.ignore_patterns("__pycache__"))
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
    run(*pip, "install", *offline, "--target", "site", requirement)
    shutil.rmtree(source)

    environment = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
    output = run(sys.executable, "-m", "cleanrl.ppo", *BY_NAME["ppo"].flags("CartPole-v1"), env=environment)
    assert re.search(r"Train further: .*site/cleanrl/ppo.py", output)
    played = run("site/bin/cleanrl", "enjoy", "run", "--episodes", "1", env=environment)
    assert f"{result(Path('run'))['eval_returns'][0]:g}" in played

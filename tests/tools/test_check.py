"""`cleanrl check` passes the bundled scripts, and gives each planted fault the right diagnosis."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from catalog import BY_NAME, SCRIPTS, case, every_script, result
from cleanrl.tools.check import properties, suspect_lines
from cleanrl.tools.cli import main
from cleanrl.tools.run_folder import open_run
from mutants import faults_of, plant

DIAGNOSES = {
    "wrong sign": properties.REWARD,
    "stores the next observation": properties.OBSERVATION,
    "no discounting": properties.DELAY,
    "no target update": properties.DELAY,
    "no bootstrap at a time limit": properties.TIME_LIMIT,
    "bootstraps from the reset": properties.TIME_LIMIT,
    "no done mask": properties.TERMINATION,
    "time limit overrides termination": properties.TERMINATION,
    "sum crosses time limits": properties.SEPARATION,
    "unseeded noise": properties.SEED,
    "optimizer not saved": properties.RESUME,
    "buffer not saved": properties.RESUME,
}
# By default: one script for each kind of loop and of agent, and one fault for each property.
QUICK_SCRIPTS = [
    "ppo_continuous_action",
    "ppo_lstm",
    "ppo_composite",
    "a2c",
    "pqn",
    "c51",
    "td3_continuous_action",
    "sac_continuous_action",
]
QUICK_FAULTS = {
    "wrong sign": "ppo",
    "stores the next observation": "ppo",
    "no target update": "dqn",
    "no bootstrap at a time limit": "ppo",
    "no done mask": "ppo",
    "sum crosses time limits": "ppo",
    "unseeded noise": "ppo",
    "buffer not saved": "dqn",
}


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        case(script.name, seed, is_quick=seed == 1 and script.name in QUICK_SCRIPTS)
        for script in SCRIPTS
        for seed in range(1, 6)
    ],
)
def test_bundled_scripts_pass(name, seed, capsys):
    status = main(["check", str(BY_NAME[name].path), "--seed", str(seed)])
    output = capsys.readouterr().out
    assert (status, output.count("  ok  ")) == (0, 8), output


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        case(script.name, fault, is_quick=QUICK_FAULTS.get(fault) == script.name)
        for script in SCRIPTS
        for fault in faults_of(script)
    ],
)
def test_a_fault_gets_its_diagnosis_and_no_other(name, fault, capsys):
    path = plant(name, fault)
    assert main(["check", str(path)]) == 1
    output = capsys.readouterr().out
    assert re.findall(r"FAIL  (.*)", output) == [DIAGNOSES[fault].name], output
    number, code = re.search(rf"{path}:(\d+): (.*)", output).groups()
    assert path.read_text().splitlines()[int(number) - 1].strip() == code


@every_script
def test_each_fault_can_be_planted_and_its_diagnosis_points_at_a_line(script):
    faults = faults_of(script)
    assert len(faults) >= 5  # or a new wording has quietly put the script beyond their reach
    for fault in faults:
        assert suspect_lines(plant(script.name, fault), DIAGNOSES[fault].suspects), fault


def test_a_crash_shows_its_traceback_and_options_reach_the_trials():
    source = BY_NAME["ppo"].path.read_text()
    Path("my ppo.py").write_text(source.replace("        run.finish()\n", "        run.finish()\n        {}['oops']\n"))
    options = ["--keep", "kept", "--seed", "4", "--effort", "0.5", "--flags=--exp-name 'a; b'"]
    done = subprocess.run([sys.executable, "-m", "cleanrl.tools", "check", "my ppo.py", *options], capture_output=True)
    assert done.returncode == 1
    assert re.search(rb"FAIL  runs without crashing.*KeyError: 'oops'", done.stdout, re.DOTALL)
    run = open_run("kept/bandit-0")
    assert (run.args["seed"], run.args["exp_name"], result(run.path)["global_step"]) == (4, "a; b", 768)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["absent.py"], "cannot read"),
        (["plain.py"], "does not define Args"),
        (["PPO", "--effort", "0"], "--effort 0"),
        (["PPO", "--flags='"], "quotes"),
        (["PPO", "--flags=--gama 1"], "did you mean --gamma?"),
        (["PPO", "--keep", "."], "already exists"),
        (["PPO", "--keep", "plain.py/kept"], "cannot be made"),
    ],
)
def test_bad_input(words, expected, capsys):
    Path("plain.py").write_text("x = 1\n")
    assert main(["check", *[str(BY_NAME["ppo"].path) if word == "PPO" else word for word in words]]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "cleanrl.tools", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "sweep" in done.stdout
    assert "argparse" in done.stderr
    assert "torch" not in done.stderr

"""`cleanrl check` passes the bundled scripts, and gives each planted fault the right diagnosis."""

import ast
import math
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from catalog import BY_NAME, ROOT, SCRIPTS, case, edited, every_script, needs_compiler, result
from cleanrl.tools.check import properties, suspect_lines
from cleanrl.tools.check.trials import NotJudged, Trials, first_difference, start_method
from cleanrl.tools.cli import main
from cleanrl.tools.run_folder import open_run
from cleanrl.tools.scripts import load_script
from mutants import faults_of, plant
from plot_runs import write_run
from script_text import END_OF_ITERATION, FINISH, OPTIMIZER_STEP, START, named_in_start
from text_edits import after, before, with_edits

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
# By default each property is broken once or twice. Those that take Doors are several times cheaper with replay.
QUICK_FAULTS = {
    "ppo": ["wrong sign", "stores the next observation", "unseeded noise", "optimizer not saved"],
    "dqn": ["no target update", "no bootstrap at a time limit", "no done mask", "unseeded noise", "buffer not saved"],
}
# A player's last observation in a Quiz is its question again, so this shows only in Doors, under other properties.
MISDIAGNOSED = ("ppo_pettingzoo_turn_based", "stores the next observation")


def mutants(is_quick):
    pairs = [(script.name, fault) for script in SCRIPTS for fault in faults_of(script)]
    cases = [case(*pair, is_quick=is_quick(*pair)) for pair in pairs if pair != MISDIAGNOSED]
    return pytest.mark.parametrize(("name", "fault"), cases)


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        case(script.name, seed, is_quick=seed == 1 and script.name == "dqn")
        for script in SCRIPTS
        for seed in range(1, 6)
    ],
)
def test_bundled_scripts_pass(name, seed, capsys):
    status = main(["check", str(BY_NAME[name].path), "--seed", str(seed)])
    output = capsys.readouterr().out
    passed = output.count("  ok  ") + output.count("magnifies rounding") + output.count("no C++ compiler")
    assert (status, passed) == (0, len(properties.properties_of(BY_NAME[name].module))), output


@mutants(is_quick=lambda name, fault: fault in QUICK_FAULTS.get(name, []))
@pytest.mark.integration
def test_each_fault_breaks_the_property_named_for_it(name, fault, own_import_path):
    """Only that property's trials are run. The tests around this one show that it holds without the fault."""
    trials = Trials(load_script(plant(name, fault)), Path.cwd(), seed=1, effort=1, flags=[])
    ((tested, symptom),) = properties.examine(trials, [DIAGNOSES[fault]])
    assert tested == DIAGNOSES[fault]
    assert symptom
    if fault.endswith("not saved"):
        assert re.search(rf"The resume is refused: \w*{fault.split()[0]}\w* changes", symptom), symptom


@pytest.mark.slow
@mutants(is_quick=lambda name, fault: (name, fault) == ("ppo", "sum crosses time limits"))
def test_a_fault_gets_its_diagnosis_and_no_other(name, fault, capsys):
    path = plant(name, fault)
    assert main(["check", str(path)]) == 1
    output = capsys.readouterr().out
    assert re.findall(r"FAIL  (.*)", output) == [DIAGNOSES[fault].name], output
    number, code = re.search(rf"{path}:(\d+): (.*)", output).groups()
    assert path.read_text().splitlines()[int(number) - 1].strip() == code


@pytest.mark.slow
def test_the_fault_that_gets_another_diagnosis_still_fails(capsys):
    assert main(["check", str(plant(*MISDIAGNOSED))]) == 1
    assert "FAIL" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("start", "change", "is_named"),
    [
        ("multiplier = 0.0", "multiplier = max(0.0, multiplier - 0.1)", False),
        case("multiplier = np.zeros(1)", "multiplier[0] = max(0.0, multiplier[0] - 0.1)", False, is_quick=False),
        case("multiplier = np.zeros(1)", "multiplier[0] = max(0.0, multiplier[0] - 0.1)", True, is_quick=False),
    ],
)
def test_a_variable_must_be_named_even_if_the_task_leaves_it_at_0(start, change, is_named, own_import_path):
    edits = before(START, start) | after(END_OF_ITERATION, change)
    script = edited("ppo", edits | (named_in_start("multiplier") if is_named else {}))
    trials = Trials(script.module, Path.cwd(), seed=1, effort=0.5, flags=[])
    ((tested, symptom),) = properties.examine(trials, [properties.RESUME])
    if is_named:
        assert symptom is None
    else:
        assert re.match("The resume is refused: multiplier changes .* not named in run.start", symptom)
        assert suspect_lines(script.path, tested.suspects)[0].endswith(start)


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    ("name", "anchor", "lines"),
    [
        ("ppo", START, ["for p in [] if args.compile else agent.actor.parameters(): p.register_hook(lambda g: g * 0)"]),
        ("ppo", START, ["args.ent_coef *= 1 if args.compile else 0.5"]),
        ("dqn", OPTIMIZER_STEP, ["if run.global_step > 260 and not args.compile: optimizer.zero_grad()"]),
    ],
)
def test_an_edit_that_only_the_eager_run_has_is_found(name, anchor, lines, own_import_path):
    """The runner drops no edit that is known, so these scripts do that themselves."""
    script = edited(name, before(anchor, *lines))
    trials = Trials(script.module, Path.cwd(), seed=1, effort=1, flags=[])
    ((tested, symptom),) = properties.examine(trials, [properties.COMPILED])
    assert symptom.startswith("With each of 3 seeds, --compile and --no-compile part ways.")
    assert any(hint.endswith(lines[0]) for hint in suspect_lines(script.path, tested.suspects))


@pytest.mark.parametrize(
    ("parted", "expected", "count"),
    [
        ([], None, 2),
        (["compiled-0.4-1"], None, 5),  # rounding has tipped something, with one seed
        (["compiled"], "With each of 3 seeds", 9),
        (["compiled-0.4", "nudged-0.4"], None, 5),  # the script magnifies rounding, but not in a shorter run
        (["compiled", "nudged-0.4"], "With each of 3 seeds", 12),
        (["compiled", "nudged"], "this script magnifies rounding", 9),
    ],
)
@needs_compiler
def test_runs_that_part_count_only_where_rounding_is_not_to_blame(parted, expected, count, monkeypatch):
    trials = Trials(BY_NAME["dqn"].module, Path.cwd(), seed=1, effort=1, flags=[])
    runs = []

    def run(name, _words, _variables):
        runs.append(Path(name))
        runs[-1].mkdir()
        torch.save({"weight": torch.full([9], 1e-3 * name.startswith(tuple(parted)))}, runs[-1] / "model.pt")
        return runs[-1]

    monkeypatch.setattr(trials, "run", run)
    ((_, symptom),) = properties.examine(trials, [properties.COMPILED])
    assert symptom.startswith(expected) if expected else symptom is None
    assert isinstance(symptom, NotJudged) == ("nudged" in parted)
    assert len(runs) == count


def test_it_checks_a_script_on_the_users_own_task_and_says_that_there_is_no_compiler(capsys, monkeypatch):
    monkeypatch.setenv("CXX", "absent-compiler")
    wrapper = "gymnasium.wrappers.TimeLimit(max_episode_steps=9)"
    task = ["--env-id", "FrozenLake-v1", "--env-kwargs", '{"map_name": "8x8"}', "--wrappers", wrapper]
    options = ["--flags=--num-envs 2", "--effort", "0.5", "--keep", "kept"]
    assert main(["check", str(BY_NAME["ppo"].path), *task, *options]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        "  ok    repeats from a seed",
        "  ok    resumes exactly",
        "  ?     the compiled weights follow the eager ones "
        "(not judged: there is no C++ compiler, absent-compiler, so every run is eager)",
        "The other 2 properties hold.",
    ]
    args = open_run("kept/stopped").args
    assert (args["env_id"], args["env_kwargs"]) == ("FrozenLake-v1", {"map_name": "8x8"})
    assert (list(args["wrappers"]), args["num_envs"]) == ([wrapper], 2)
    assert "Resuming from step 512" in Path("kept/stopped.log").read_text()


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    ("name", "env_id"), [("dqn", "Acrobot-v1"), ("ppo_continuous_action", "Pendulum-v1"), ("bc", "CartPole-v1")]
)
def test_bundled_scripts_pass_on_a_users_own_task(name, env_id, capsys):
    assert main(["check", str(BY_NAME[name].path), "--env-id", env_id]) == 0
    assert "All 3 properties hold." in capsys.readouterr().out


@every_script
def test_each_fault_can_be_planted_and_its_diagnosis_points_at_a_line(script):
    for fault in faults_of(script):
        assert suspect_lines(plant(script.name, fault), DIAGNOSES[fault].suspects), fault


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_the_hints_show_the_faulty_line_or_the_function_that_holds_it(name):
    script = BY_NAME[name]
    for fault in faults_of(script):
        path = plant(name, fault)
        lines = zip(path.read_text().splitlines(), script.path.read_text().splitlines(), strict=True)
        faulty = next(number for number, (broken, sound) in enumerate(lines, start=1) if broken != sound)
        functions = [node for node in ast.parse(path.read_text()).body if getattr(node, "name", "train") != "train"]
        right = {faulty, *(node.lineno for node in functions if node.lineno <= faulty <= node.end_lineno)}
        assert right & {int(hint.split(":")[1]) for hint in suspect_lines(path, DIAGNOSES[fault].suspects)}, fault


def test_a_diagnostic_that_is_nan_in_both_runs_is_no_difference():
    for name, last in [("one", 1), ("other", 2)]:
        write_run(name, [math.nan, last])
    assert first_difference(Path("one"), Path("other")) == "charts/episodic_return differs at step 200"


@pytest.mark.slow
def test_a_crash_shows_its_traceback_and_options_reach_the_trials(capsys):
    source = BY_NAME["ppo"].path.read_text()
    Path("my ppo.py").write_text(with_edits(source, {FINISH: "run.finish()['oops']"}))
    options = ["--keep", "kept", "--seed", "4", "--effort", "0.5", "--flags=--exp-name 'a; b'"]
    assert main(["check", "my ppo.py", *options]) == 1
    assert re.search(r"FAIL  runs without crashing.*KeyError: 'oops'", capsys.readouterr().out, re.DOTALL)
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
        (["PPO", "--env-id", "Absent-v0"], "Absent-v0"),
        (["PPO", "--env-id", "CartPole-v1", "--env-kwargs", "[1]"], "no JSON object"),
        (["PPO", "--keep", "."], "already exists"),
        (["PPO", "--keep", "plain.py/kept"], "cannot be made"),
    ],
)
def test_bad_input(words, expected, capsys):
    Path("plain.py").write_text("x = 1\n")
    assert main(["check", *[str(BY_NAME["ppo"].path) if word == "PPO" else word for word in words]]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line


@pytest.mark.slow
def test_it_works_in_a_clone_that_is_not_installed():
    """Without its `site`, Python reads no .pth file, and so does not know of this project."""
    variables = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
    command = [sys.executable, "-S", "-m", "cleanrl.tools", "check", shutil.copy(BY_NAME["dqn"].path, Path.cwd())]
    subprocess.run(command, cwd=ROOT, env=variables, check=True)


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "cleanrl.tools", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "sweep" in done.stdout
    assert "argparse" in done.stderr
    assert "torch" not in done.stderr


@pytest.mark.parametrize(("platform", "method"), [("linux", "forkserver"), ("darwin", "spawn"), ("win32", "spawn")])
def test_trials_are_forked_on_linux_alone(monkeypatch, platform, method):
    monkeypatch.setattr("cleanrl.tools.check.trials.sys", SimpleNamespace(platform=platform))
    assert start_method() == method

"""`cleanrl tune`, on a stand-in whose return is 100 + seed at a learning rate of 0.01, and less away from that."""

import json
import math
import os
import shlex
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import optuna
import pytest
from optuna.trial import TrialState

from cleanrl.tools import machine
from cleanrl.tools.cli import main
from cleanrl.tools.tune.baseline import flags_of
from cleanrl.tools.tune.search import evaluations
from cleanrl.tools.tune.space import space_for_script
from scratch_folder import edit, refusal_of
from sweep_helpers import copy_stand_in, wait_for

RATE = ["--param", "learning-rate", "log", "1e-5", "1"]
SMALL = ["--num-seeds", "1", "--confirm-seeds", "1", "--workers", "1"]


@pytest.fixture(autouse=True)
def own_copy_of_the_script(in_a_scratch_folder):
    copy_stand_in("script.py")


def edit_script(old, new):
    edit("script.py", {old: new})


def hold_runs_under(folder):
    """Have the runs under `folder` wait at half time, for as long as a file named gate exists."""
    edit_script("while args.hold_while and os.path.exists(args.hold_while)", f"while is_held({folder!r}, folder)")
    edit_script(
        "def main(", "def is_held(part, path):\n    return part in str(path) and Path('gate').exists()\ndef main("
    )
    Path("gate").touch()


def words_for(*words, flags="", folder="study"):
    return ["tune", "--command", f"python script.py {flags}", "--output-dir", folder, *SMALL, *map(str, words)]


def tune(*words, **options):
    return main(words_for(*words, **options))


def trials(folder="study"):
    return optuna.load_study(study_name="cleanrl", storage=f"sqlite:///{folder}/study.db").trials


def final_return(rate, seed):
    return 100 + seed - 10 * math.log10(rate / 0.01) ** 2


def starts(pattern):
    paths = sorted(Path("study").glob(f"{pattern}/starts.jsonl"))
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def best_config(folder="study"):
    return tomllib.loads(Path(folder, "best.toml").read_text())


def refusal(capsys, *words, **options):
    return refusal_of(main, words_for(*words, **options), capsys)


@pytest.fixture
def start_study():
    """Starts a study in a process of its own, on a machine that claims to have two cores."""
    processes = []

    def start(*words):
        code = "from cleanrl.tools import cli, machine; machine.usable_cores = lambda: 2; raise SystemExit(cli.main())"
        processes.append(subprocess.Popen([sys.executable, "-c", code, *words_for(*words)]))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


# ---- Searching -------------------------------------------------------------------------------------------------------


@pytest.mark.integration
def test_it_finds_the_optimum_prunes_and_confirms_on_fresh_seeds(capsys):
    assert tune(*RATE, "--trials", 20, "--num-seeds", 2, "--confirm-seeds", 5, flags="--learning-rate 1e-4") == 0
    rate = best_config()["learning-rate"]
    assert 0.005 < rate < 0.02
    complete = [trial for trial in trials() if trial.state == TrialState.COMPLETE]
    assert rate == max(complete, key=lambda trial: trial.value).params["learning-rate"]
    for trial in complete:
        assert trial.value == pytest.approx(final_return(trial.params["learning-rate"], seed=1.5))
    pruned = [trial for trial in trials() if trial.state == TrialState.PRUNED]
    assert any(len(starts(f"trial-{trial.number:03d}/*")) == 1 for trial in pruned)  # its second seed was spared

    fresh = [json.loads(path.read_text()) for path in Path("study/confirm").glob("*/*/args.json")]
    expected = [(learning_rate, seed) for learning_rate in [1e-4, rate] for seed in range(3, 8)]
    assert sorted((flags["learning_rate"], flags["seed"]) for flags in fresh) == expected
    printed = capsys.readouterr().out
    assert "\nConfirmed." in printed
    assert main(shlex.split(printed.partition("See the curves: cleanrl")[2])) == 0
    assert "| Tuned   | Baseline |           1 |" in capsys.readouterr().out
    assert not list(Path("study").glob("trial-*/*/checkpoint.pt"))


def test_a_bad_run_is_pruned_while_it_trains():
    hold_runs_under("trial-005")  # it would never end by itself
    edit_script("def score(args, step):", "def score(args, step):\n    if 'trial-005' in args.run_dir: return -99")
    assert tune(*RATE, "--trials", 6) == 0
    assert (trials()[5].state, trials()[5].intermediate_values) == (TrialState.PRUNED, {1: -99, 2: -99})
    with pytest.raises(ProcessLookupError):
        os.kill(starts("trial-005/*")[0]["pid"], 0)


@pytest.mark.slow
def test_no_prune():
    edit_script("def score(args, step):", "def score(args, step):\n    if 'trial-005' in args.run_dir: return -99")
    assert tune(*RATE, "--trials", 6, "--no-prune") == 0
    assert trials()[5].value == -99


@pytest.mark.slow
def test_a_winner_that_was_lucky_is_not_confirmed(capsys):
    edit_script(
        "def score(args, step):", "def score(args, step):\n    if args.gamma < 0.9: return 200 * (args.seed == 1)"
    )
    assert tune("--param", "gamma", "float", 0.1, 0.5, "--trials", 1, "--confirm-seeds", 5) == 0
    assert "Not confirmed. Against the baseline on fresh seeds: lower." in capsys.readouterr().out
    assert "# Not confirmed" in Path("study/best.toml").read_text()


@pytest.mark.slow
def test_environments_weigh_the_same_whatever_their_returns():
    edit_script("return (100", "return (1000 if args.env_id == 'Big-v0' else 1) * (100")
    assert tune(*RATE, "--trials", 1, "--env-ids", "Big-v0", "Small-v0") == 0
    (trial,) = trials()
    # In both, the baseline's episodes range from a tenth of its final return to all of it.
    assert trial.value == pytest.approx((final_return(trial.params["learning-rate"], seed=1) - 10.1) / (101 - 10.1))
    assert "env-id" not in best_config()


@pytest.mark.slow
def test_given_ranges_of_returns():
    Path("ranges.toml").write_text("A = [0, 100]\nB = [50, 250]")
    assert tune(*RATE, "--trials", 1, "--env-ids", "A", "B", "--normalize", "ranges.toml") == 0
    score = final_return(trials()[0].params["learning-rate"], seed=1)
    assert trials()[0].value == pytest.approx((score / 100 + (score - 50) / 200) / 2)


def test_text_stays_text_and_the_config_holds_the_commands_flags():
    name, folder, env_id = 'it\'s "a" $(touch hacked); x', "my study?#%20'", "a b/$HOME;-v0"
    Path("base.toml").write_text("gamma = 0.5\nseed = 9")
    flags = f"--exp_name {shlex.quote(name)} --config base.toml --total-timesteps 5"
    assert tune(*RATE, "--trials", 1, "--env-ids", env_id, flags=flags, folder=folder) == 0
    config = best_config(folder)
    assert config.pop("learning-rate") != 0.01
    assert config == {"env-id": env_id, "exp-name": name, "gamma": 0.5, "total-timesteps": 5}
    assert set(os.listdir()) == {"script.py", "base.toml", folder}


# ---- Failures --------------------------------------------------------------------------------------------------------


def test_a_failed_trial_does_not_end_the_study(capsys):
    assert tune("--param", "fail-seed", "choice", 1, 99, "--trials", 5) == 0
    assert {(trial.params["fail-seed"], trial.state) for trial in trials()} == {
        (1, TrialState.PRUNED),
        (99, TrialState.COMPLETE),
    }
    assert "failed: RuntimeError: this seed fails" in capsys.readouterr().out


def test_a_space_that_always_fails_ends_it(capsys):
    assert tune("--param", "gamma", "choice", "high", "low") == 1
    assert len(trials()) == 10 and "in a row" in capsys.readouterr().err
    assert not Path("study/best.toml").exists()


def test_a_command_that_crashes_untuned(capsys):
    assert tune(*RATE, flags="--fail-seed 1") == 1
    assert "this seed fails" in capsys.readouterr().err
    assert "Traceback" in next(Path("study").glob("baseline/*/output.log")).read_text()


def test_a_crash_on_a_fresh_seed_confirms_nothing():
    assert tune(*RATE, "--trials", 1, flags="--fail-seed 2") == 1
    assert "Not confirmed. 2 of the fresh runs failed" in Path("study/best.toml").read_text()


# ---- Stopping and resuming -------------------------------------------------------------------------------------------


@pytest.mark.slow
def test_typing_it_again_repeats_nothing_and_more_trials_extend_it():
    assert tune(*RATE, "--trials", 2) == 0
    before = starts("**")
    assert tune(*RATE, "--trials", 2) == 0
    assert starts("**") == before
    assert tune(*RATE, "--trials", 4) == 0
    assert tune(*RATE, "--trials", 4, folder="at-once") == 0
    assert tune(*RATE, "--trials", 1, "--sampler-seed", 1, folder="other") == 0
    rates = [trial.params["learning-rate"] for trial in trials()]
    assert rates == [trial.params["learning-rate"] for trial in trials("at-once")]
    assert len({*rates, trials("other")[0].params["learning-rate"]}) == 5


@pytest.mark.parametrize(
    ("number", "status"), [pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow), (signal.SIGKILL, -9)]
)
def test_a_stopped_study_resumes_the_runs_of_both_workers(start_study, capsys, monkeypatch, number, status):
    hold_runs_under("trial-")
    process = start_study(*RATE, "--trials", 3, "--workers", 2)
    wait_for(lambda: len(list(Path("study").glob("*/*/held"))) == 2)
    assert "in use by another study" in refusal(capsys, *RATE)
    drawn = [trial.params for trial in trials()]
    process.send_signal(number)
    assert process.wait() == status
    wait_for(lambda: not list(Path("study").glob("*/*/held")))

    Path("gate").unlink()
    monkeypatch.setattr(machine, "usable_cores", lambda: 2)
    assert tune(*RATE, "--trials", 3, "--workers", 2) == 0
    assert [trial.state for trial in trials()] == [TrialState.COMPLETE] * 3
    assert [trial.params for trial in trials()[:2]] == drawn
    assert [start["step"] for start in starts("trial-*/*")] == [0, 5, 0, 5, 0]


def test_a_changed_study_is_refused(capsys):
    assert tune(*RATE, "--trials", 1) == 0
    assert "--command changed" in refusal(capsys, *RATE, flags="--gamma 0.5")
    assert "the space changed" in refusal(capsys, *RATE[:-1], "2")
    assert "the seeds changed" in refusal(capsys, *RATE, "--start-seed", 5)
    assert "--env-ids changed" in refusal(capsys, *RATE, "--env-ids", "A")
    Path("study/study.db").write_text("this is no database")
    assert "cannot open" in refusal(capsys, *RATE)
    edit_script("100 + args.seed", "200 + args.seed")
    assert "the script or its --config changed" in refusal(capsys, *RATE)


# ---- Bad input -------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("words", "flags", "expected"),
    [
        ([], "", "no default space"),
        (["--param", "learning-rat", "log", 1, 2], "--hold-while script.py", "did you mean learning-rate?"),
        (RATE, "--colour red", "unrecognized arguments: --colour"),
        (RATE, "--seed 3", "--start-seed"),
        (RATE, "--config none.toml", "cannot read"),
        (RATE, "--exp-name 'open", "quotes"),
        ([*RATE, "--env-ids", "A"], "--env-id B", "leave one out"),
        ([*RATE, "--trials", 0], "", "--trials"),
        ([*RATE, "--space", "none.toml"], "", "cannot read"),
        ([*RATE, "--normalize", "none.toml"], "", "--env-ids"),
        ([*RATE, "--command", "python none.py"], "", "none.py"),
        ([*RATE, "--output-dir", "."], "", "something other than a study"),
        ([*RATE, "--output-dir", "script.py/study"], "", "cannot be written"),
    ],
)
def test_bad_input(capsys, words, flags, expected):
    assert expected in refusal(capsys, *words, flags=flags, folder="new/study")


# ---- A real script ---------------------------------------------------------------------------------------------------


def test_a_run_of_ppo_shows_its_space_and_its_stages():
    from cleanrl import ppo

    flags = "--total-timesteps 320 --num-steps 16 --eval-frequency 64 --eval-episodes 1 --no-compile --run-dir run"
    assert ppo.main(flags.split()) == 0
    assert {"learning-rate", "num-steps", "clip-coef"} < space_for_script({}, flags_of(Path("run")), fixed=[]).keys()
    assert list(evaluations(Path("run"))) == [1, 2, 3, 4]


@pytest.mark.slow
def test_the_config_of_a_study_of_ppo_repeats_the_winners_run():
    import torch

    from cleanrl import ppo

    flags = "--total-timesteps 2048 --eval-episodes 1 --no-anneal-lr --target-kl None"
    flags += """ --env-kwargs '{"render_mode": null}'"""
    command = f"python {shlex.quote(ppo.__file__)} {flags}"
    assert main(["tune", "--command", command, "--output-dir", "study", "--trials", "1", *SMALL]) == 0
    (trial,) = trials()
    assert {"learning-rate", "num-steps", "clip-coef"} < trial.params.keys() and len(trial.intermediate_values) > 1
    assert trial.params.items() < best_config().items()

    assert ppo.main(["--config", "study/best.toml", "--seed", "2", "--run-dir", "again"]) == 0
    (confirmed,) = Path("study/confirm/trial-000").glob("*/model.pt")
    torch.testing.assert_close(torch.load("again/model.pt"), torch.load(confirmed), rtol=0, atol=0)

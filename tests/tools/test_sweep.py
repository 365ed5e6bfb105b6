"""`cleanrl sweep` on this machine: the plan, typing it again, stopping, and sharing cores and GPUs."""

import importlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import pytest
import torch

import onefile_runner
from cleanrl.tools import launch, machine
from cleanrl.tools.cli import main
from cleanrl.tools.scripts import bundled_scripts
from cleanrl.tools.sweep import state
from cleanrl.tools.sweep.memory import estimate_gpu_memory_gb
from cleanrl.tools.sweep.variant import Run
from sweep_helpers import (
    AWKWARD,
    REPOSITORY,
    assert_refused,
    copy_stand_in,
    first_steps,
    folders,
    held,
    in_background,
    is_alive,
    press_ctrl_c,
    put_on_path,
    read,
    snapshot,
    starts,
    sweep,
    sweep_of_an_uninstalled_clone,
    sweep_words,
    wait_for,
)

needs_two_cores = pytest.mark.skipif(machine.usable_cores() < 2, reason="two runs must fit side by side")


@pytest.fixture(autouse=True)
def stand_in(in_a_scratch_folder, monkeypatch):
    copy_stand_in()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def flags_of_runs(*names):
    return sorted(tuple(read(folder, "args.json")[name] for name in names) for folder in folders())


# ---- The plan --------------------------------------------------------------------------------------------------------


def test_each_command_environment_and_seed_gets_a_folder_a_log_and_a_row(capsys):
    commands = ["--command", "python s.py", "python s.py --learning-rate 0.1"]
    assert main(["sweep", *commands, *shlex.split("--env-ids A B --num-seeds 2 --start-seed 0 --output-dir out")]) == 0

    expected = [(rate, env, seed) for rate in [0.01, 0.1] for env in "AB" for seed in [0, 1]]
    assert flags_of_runs("learning_rate", "env_id", "seed") == expected
    for folder in folders():
        assert (folder / "output.log").read_text() == f"Training on {folder.name[0]} from step 0.\nFinished.\n"
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert sum(line.startswith("[") and "/8] finished" in line for line in lines) == 8
    assert {"A 100.5 100.5 +/- 0.707 2 finished", "B 90.5 90.5 +/- 0.707 2 finished"} <= set(lines)
    assert "8 runs: 8 finished." in lines


def test_a_grid_overrides_the_command_and_flags_after_two_dashes_reach_every_run():
    grid = shlex.split("--grid learning_rate 0.1 1e-3 0.1 --grid gamma -1 0.5 -- --total-timesteps 4")
    assert sweep("--gamma 0.7 --env-id Own-v0", *grid) == 0
    expected = [(rate, gamma, 4, "Own-v0") for rate in [0.001, 0.1] for gamma in [-1, 0.5]]
    assert flags_of_runs("learning_rate", "gamma", "total_timesteps", "env_id") == expected


def test_a_dry_run_prints_what_is_left_to_do_and_writes_nothing(capsys):
    assert sweep("", "--dry-run") == 0
    assert not Path("out").exists()
    sweep(f"--exp-name {shlex.quote(AWKWARD)}")
    capsys.readouterr()
    before = snapshot()
    assert sweep(f"--exp-name {shlex.quote(AWKWARD)}", "--dry-run", seeds=2) == 0
    assert snapshot() == before

    plan = capsys.readouterr().out
    assert "# 2 runs: 1 finished, 1 new." in plan
    (command,) = [line for line in plan.splitlines() if not line.startswith("#")]
    subprocess.run([sys.executable, *shlex.split(command)[1:]], check=True)
    assert flags_of_runs("seed", "exp_name") == [(1, AWKWARD), (2, AWKWARD)]


def test_quotes_spaces_and_shell_characters_stay_text():
    script = copy_stand_in(f"{AWKWARD}.py")
    env_ids = [AWKWARD, "../../up", "ALE/Pong-v5", "ALE-Pong-v5", "module:Id-v0", "x" * 300]
    command = shlex.join(["python", str(script), "--exp-name=--" + AWKWARD])
    assert main(["sweep", "--command", command, "--env-ids", *env_ids, "--num-seeds=1", "--output-dir", AWKWARD]) == 0
    runs = [read(folder, "args.json") for folder in folders(AWKWARD)]
    assert sorted(run["env_id"] for run in runs) == sorted(env_ids)
    assert {run["exp_name"] for run in runs} == {"--" + AWKWARD}
    assert set(os.listdir()) == {"s.py", script.name, AWKWARD}


def test_a_script_can_import_its_neighbours():
    Path("mine").mkdir()
    Path("mine/neighbour.py").write_text("print('the neighbour')")
    Path("mine/s.py").write_text("import neighbour\n" + Path("s.py").read_text())
    assert sweep("", "--command", "python mine/s.py") == 0
    assert sum("the neighbour" in (folder / "output.log").read_text() for folder in folders()) == 1


def test_a_script_finds_the_runner_of_a_clone_that_is_not_installed():
    assert main(sweep_of_an_uninstalled_clone()) == 0


def test_an_installed_runner_does_not_move_site_packages_forward(monkeypatch):
    monkeypatch.setattr(onefile_runner, "__file__", "/venv/site-packages/onefile_runner/__init__.py")
    assert Run("name", ["python"], "s.py", None, [], import_path="/mine").python_path("/more") == "/mine:/more"


# ---- Failures --------------------------------------------------------------------------------------------------------


def test_a_failure_is_listed_with_its_log_spares_the_others_and_is_tried_again(capsys):
    assert sweep("--fail-seed 1", "--workers", "1", seeds=2) == 1
    output = capsys.readouterr().out
    assert f"1 failed: exit status 1: RuntimeError: this seed fails\n  {folders()[0].resolve()}/output.log\n" in output
    assert "2 runs: 1 finished, 1 failed." in output
    assert main(["sweep", "--output-dir", "out", "--status"]) == 1
    assert "2 runs: 1 finished, 1 failed." in capsys.readouterr().out

    assert sweep("--fail-seed 1", seeds=2) == 1
    assert first_steps() == [[0, 0], [0]]


@pytest.mark.parametrize(
    ("script", "failure"),
    [
        ("pass", "exit status 0, but the script wrote no result.json"),
        ("import os; os.kill(os.getpid(), 9)", "killed, perhaps for lack of memory"),
        ("import os; os.kill(os.getpid(), 14)", "ended by signal 14 (Alarm clock)"),
        ("import sys; print('error: no such flag'); sys.exit(2)", "exit status 2: error: no such flag"),
    ],
)
def test_only_a_result_counts_as_success(capsys, script, failure):
    Path("s.py").write_text(script)
    assert sweep() == 1
    assert f"1 failed: {failure}" in capsys.readouterr().out


# ---- Typing it again -------------------------------------------------------------------------------------------------


def test_finished_runs_are_untouched_and_new_ones_are_added():
    sweep("--gamma 0.5 --learning-rate 0.1", "--env-ids", "A")
    before = snapshot("out")
    respelled = "--learning_rate=0.1   '--gamma' 0.5"
    assert sweep(respelled, "--env-ids", "A", "--track") == 0
    assert snapshot("out") == before

    assert sweep(respelled, "--env-ids", "A", "B", "--grid", "gamma", "0.5", "0.6", seeds=2) == 0
    assert before.items() <= snapshot("out").items()
    assert first_steps() == [[0]] * 8


@pytest.mark.parametrize("change", ["flag", "script", "config"])
def test_a_changed_command_never_passes_for_a_finished_run(capsys, change):
    Path("tuned.toml").write_text("learning-rate = 0.01")
    sweep("--config tuned.toml")
    (earlier,), before = folders(), snapshot("out")
    flags = "--config tuned.toml --learning-rate 0.1" if change == "flag" else "--config tuned.toml"
    if change == "script":
        Path("s.py").write_text(Path("s.py").read_text().replace("(100 + args.seed", "(90 + args.seed"))
    if change == "config":
        Path("tuned.toml").write_text("learning-rate = 0.1")

    assert sweep(flags) == 0
    (later,) = set(folders()) - {earlier}
    assert read(later, "result.json")["eval_returns"] == [90, 92]
    assert before.items() <= snapshot("out").items()
    assert (f"has changed since {earlier.parent.name}" in capsys.readouterr().out) == (change != "flag")


@pytest.mark.parametrize(
    ("flags", "path"),
    [
        ("--init-from .", "model.pt"),
        ("--teacher-run .", "model.pt"),
        ("--dataset-id mine-v0", "datasets/mine-v0/data/metadata.json"),
    ],
)
def test_changed_weights_or_data_make_another_run(flags, path, capsys):
    plans = []
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    for weights in ["first", "second", "first"]:
        Path(path).write_text(weights)
        sweep(flags, "--dry-run")
        plans.append(capsys.readouterr().out)
    assert plans[0] == plans[2] != plans[1]


def test_an_edit_does_not_reach_the_runs_that_are_waiting():
    Path("hold").touch()
    Path("tuned.toml").write_text("gamma = 0.5")
    with in_background(sweep_words("--hold-while hold --config tuned.toml", "--workers=1", seeds=2)) as process:
        wait_for(held)
        Path("s.py").write_text("raise SystemExit(1)")
        Path("tuned.toml").write_text("gamma = 0.6")
        Path("hold").unlink()
        assert process.wait(60) == 0
    assert flags_of_runs("seed", "gamma") == [(1, 0.5), (2, 0.5)]

    # The frozen files are the way back to that sweep.
    source = folders()[0].parent / "source"
    command = f"python {source}/s.py --hold-while hold --config {source}/tuned.toml"
    assert main(["sweep", "--command", command, "--output-dir", "out"]) == 0
    assert first_steps() == [[0]] * 3


def test_two_sweeps_in_one_folder_share_the_work(capsys):
    Path("hold").touch()
    words = sweep_words("--hold-while hold", "--workers=1", seeds=3)
    with in_background(words) as first, in_background(words) as second:
        wait_for(lambda: len(held()) == 2)
        assert [state.fraction_done(folder) for folder in held()] == [0.4, 0.4]  # the last whole row but one
        assert main(["sweep", "--output-dir", "out", "--status"]) == 0
        assert "2 running" in capsys.readouterr().out
        Path("hold").unlink()
        assert (first.wait(60), second.wait(60)) == (0, 0)
    assert first_steps() == [[0]] * 3


# ---- Stopping --------------------------------------------------------------------------------------------------------


@needs_two_cores
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_every_run_and_leaves_no_process(number):
    Path("hold").touch()
    with in_background(sweep_words("--hold-while hold --stubborn-helper", "--workers=2", seeds=3)) as process:
        wait_for(lambda: len(held()) == 2)
        os.killpg(process.pid, number)
        assert "3 runs: 2 stopped, 1 new." in process.communicate(timeout=60)[0]
        assert process.returncode == 128 + number
    pids = [starts(folder)[0][role] for folder in folders() for role in ["pid", "helper"]]
    wait_for(lambda: not any(map(is_alive, pids)))

    Path("hold").unlink()
    assert sweep("--hold-while hold --stubborn-helper", seeds=3) == 0
    assert first_steps() == [[0, 5], [0, 5], [0]]
    wait_for(lambda: not any(is_alive(starts(folder)[-1]["helper"]) for folder in folders()))


def test_runs_save_even_when_the_sweep_is_killed_outright():
    Path("hold").touch()
    with in_background(sweep_words("--hold-while hold")) as process:
        (folder,) = wait_for(held)
        process.kill()
        wait_for(lambda: not is_alive(starts(folder)[0]["pid"]))
    assert read(folder, "checkpoint.pt") == {"step": 5}


def test_ctrl_c_saves_when_it_has_also_ended_the_reader_of_the_output():
    Path("hold").touch()
    with in_background(sweep_words("--hold-while hold")) as process:
        (folder,) = wait_for(held)
        process.stdout.close()
        press_ctrl_c(process)
        assert process.wait(60) == 128 + signal.SIGPIPE
    assert (state.state_of(folder), read(folder, "checkpoint.pt")) == ("stopped", {"step": 5})


def test_a_script_under_a_launcher_gets_time_to_save():
    Path("hold").touch()
    Path("launcher").write_text('"$@"\necho this keeps the shell from replacing itself')
    slow_to_save = "time.sleep(0.5); write_json(checkpoint"
    Path("s.py").write_text(Path("s.py").read_text().replace("write_json(checkpoint", slow_to_save))
    command = shlex.join(["sh", "launcher", sys.executable, "s.py", "--hold-while", "hold"])
    with in_background(["sweep", "--command", command, "--num-seeds=1", "--output-dir=out"]) as process:
        (folder,) = wait_for(held)
        press_ctrl_c(process)
        assert process.wait(60) == 130
    assert read(folder, "checkpoint.pt") == {"step": 5}


def test_a_second_ctrl_c_kills_a_run_that_does_not_stop():
    Path("hold").touch()
    Path("s.py").write_text(Path("s.py").read_text().replace("signals.append(caught)", "None"))
    with in_background(sweep_words("--hold-while hold")) as process:
        (folder,) = wait_for(held)
        wait_for(lambda: press_ctrl_c(process) or process.poll() is not None)
        assert "1 run: 1 stopped." in process.stdout.read()
    assert not is_alive(starts(folder)[0]["pid"])


@pytest.mark.slow
def test_a_real_script_that_is_stopped_ends_with_the_weights_of_one_that_was_not():
    command = "python " + shutil.copy(REPOSITORY / "cleanrl/ppo.py", "my_ppo.py")
    flags = shlex.split("--total-timesteps 8192 --eval-episodes 1")
    words = ["sweep", "--command", command, "--env-ids=CartPole-v1", "--num-seeds=1", "--output-dir=out", "--", *flags]
    with in_background(words) as process:
        wait_for(lambda: list(Path("out").glob("*/*/metrics.jsonl")))
        press_ctrl_c(process)
        assert process.wait(120) == 130
    assert main(words) == 0
    (folder,) = folders()
    assert "Resuming from step" in (folder / "output.log").read_text()

    from cleanrl import ppo

    assert ppo.main([*flags, "--run-dir", "whole"]) == 0
    torch.testing.assert_close(torch.load(folder / "model.pt"), torch.load("whole/model.pt"), rtol=0, atol=0)


# ---- Cores and GPUs --------------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("flags", "further", "announced", "threads"),
    [
        ("", [], "8 at a time.", "1"),
        ("", ["--workers=3"], "3 at a time.", "1"),
        ("--num-threads 3", ["--workers=4"], "2 at a time (8 core(s) have no room for 4 runs of 3).", "3"),
        ("--config threads.toml", [], "2 at a time.", "4"),
        ("", ["--cores-per-run=20"], "1 at a time.", "8"),
    ],
)
def test_workers_do_not_oversubscribe_cores(monkeypatch, capsys, flags, further, announced, threads):
    monkeypatch.setattr(machine, "usable_cores", lambda: 8)
    Path("threads.toml").write_text("num_threads = 4")
    assert sweep(flags, *further) == 0
    assert f"Starting 1 here, {announced}" in capsys.readouterr().out
    assert starts(folders()[0])[0]["OMP_NUM_THREADS"] == threads


@pytest.mark.parametrize(
    ("further", "seeds", "limit", "threads"),
    [
        ([], 1, "", "8"),
        (["--workers=2"], 3, "", "4"),
        (["--workers=2"], 1, "3", "3"),
        (["--cores-per-run=1"], 1, "", "1"),
    ],
)
def test_workers_share_the_physical_cores_that_would_lie_idle(monkeypatch, further, seeds, limit, threads):
    monkeypatch.setattr(machine, "usable_cores", lambda: 16)
    monkeypatch.setattr(machine, "physical_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert sweep("", *further, seeds=seeds) == 0
    assert {starts(folder)[0]["OMP_NUM_THREADS"] for folder in folders()} == {threads}


def test_environments_in_processes_of_their_own_count_as_cores(monkeypatch, capsys):
    monkeypatch.setattr(machine, "usable_cores", lambda: 8)
    sweep("--async-envs --num-envs 4")
    assert "2 at a time" in capsys.readouterr().out


def test_no_more_runs_go_at_once_than_there_are_workers(monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 8)
    children, alive = [], []

    class Counted(launch.Child):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            children.append(self)
            alive.append(sum(child.status is None for child in children))

    monkeypatch.setattr("cleanrl.tools.sweep.pool.Child", Counted)
    assert sweep("", "--workers=3", seeds=7) == 0
    assert (len(alive), max(alive)) == (7, 3)


@pytest.mark.parametrize(
    ("visible", "further", "expected"),
    [
        ("4,6", [], ["4", "6", "4"]),
        (None, [], ["GPU-a", "GPU-b", "GPU-c"]),
        ("0,1,2,3", ["--gpus-per-run=2"], ["0,1", "2,3", "0,1"]),
        ("0,1", ["--gpus-per-run=0"], ["", "", ""]),
    ],
)
def test_workers_are_spread_over_gpus(monkeypatch, visible, further, expected):
    monkeypatch.setattr(machine, "usable_cores", lambda: 3)
    put_on_path(monkeypatch, "nvidia-smi", "#!/bin/sh\nprintf 'GPU-a\\nGPU-b\\nGPU-c\\n'")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert sweep("", *further, seeds=3) == 0
    assert [starts(folder)[0]["CUDA_VISIBLE_DEVICES"] for folder in folders()] == expected


@pytest.mark.parametrize(
    ("script", "settings", "workers", "expected"),
    [
        ("sac_continuous_action", {}, None, 8),
        ("ppo_atari", {}, None, 2),
        ("ppo_atari", {}, 5, 5),
        ("ppo_atari", {"cuda": "False"}, None, 16),
        ("ppo", {}, None, 16),
        ("ppo", {"device": "cuda"}, None, 8),
    ],
)
def test_the_default_workers_fit_the_free_memory_of_the_gpus(monkeypatch, script, settings, workers, expected):
    monkeypatch.setattr(machine, "usable_cores", lambda: 16)
    table = "0, GPU-a, 100 MiB\\n1, GPU-b, 9000 MiB\\n2, GPU-c, 24000 MiB\\n"
    put_on_path(monkeypatch, "nvidia-smi", f"#!/bin/sh\nprintf '{table}'")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,GPU-c")
    needed = estimate_gpu_memory_gb((REPOSITORY / "cleanrl" / f"{script}.py").read_bytes(), settings)
    assert len(machine.make_slots(workers, gpu_memory_gb=needed)) == expected


@pytest.mark.parametrize("backend", ["local", "docker", "slurm"])
def test_windows_is_sent_to_wsl_before_anything_is_written(monkeypatch, capsys, backend):
    monkeypatch.setattr(launch, "sys", SimpleNamespace(platform="win32"))
    assert sweep("", f"--backend={backend}") == 2
    assert "use WSL" in capsys.readouterr().err
    assert not Path("out").exists()


# ---- Bad input -------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("flags", "further", "complaint"),
    [
        ("--exp-name 'open", [], "no closing quotation"),
        ("--seed 3", [], "--start-seed"),
        ("--run_dir=x", [], "--output-dir"),
        ("--env-id A", ["--env-ids", "B"], "leave one out"),
        ("--gamma 0.5 && echo done", [], "no shell runs it"),
        ("--config missing.toml", [], "cannot read missing.toml"),
        ("--config s.py", [], "cannot read s.py"),
        ("", ["--command", ""], "is empty"),
        ("", ["--command", "python missing.py"], "cannot read missing.py"),
        ("", ["--command", "python -m s"], "names no .py file"),
        ("", ["--command", "no-such-program s.py"], "no program 'no-such-program'"),
        ("", ["--grid", "gamma=0.9,0.99"], "--grid gamma 0.9 0.99"),
        ("", ["--grid", "seed", "1", "2"], "--num-seeds"),
        ("", ["--env-ids", ""], "empty id"),
        ("--env-id=", [], "--env-id holds an empty id"),
        ("", ["--num-seeds", "0"], "1 or more"),
        ("", ["--num-seeds", "1000000"], "split it"),
        ("", ["--workers", "two"], "whole number"),
        ("", ["--output-dir", "s.py/out"], "not a folder"),
        ("", ["--gpus-per-run", "1"], "0 are visible"),
        ("", ["--slurm-partition", "gpu"], "needs --backend slurm"),
        ("", ["--cancel"], "needs --backend slurm or aws"),
        ("", ["--wandb-entity", "me"], "need --track"),
        ("", ["--status"], "holds no sweep"),
        ("", ["stray"], "belongs to no flag"),
    ],
)
def test_bad_input(capsys, flags, further, complaint):
    assert_refused(capsys, sweep_words(flags, *further), complaint)


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("meta.json", '{"format": 99}', "upgrade OneFile RL"),
        ("meta.json", "{}", "not a run folder"),
        ("result.json", "{", "cannot read"),
        ("script.py", "print('foreign')", "is not the text of s.py"),
    ],
)
def test_a_folder_that_holds_something_else_is_refused(capsys, name, text, complaint):
    sweep()
    (folders()[0] / name).write_text(text)
    assert_refused(capsys, sweep_words(seeds=2), complaint)


# ---- benchmark/*.sh --------------------------------------------------------------------------------------------------


def ids_for(script):
    for module in ["benchmark.envs", "gymnasium_robotics", "ale_py", "mpe2", "shimmy"]:  # they register ids
        importlib.import_module(module)
    if "tensor" in script or script == "ppo_trxl":  # whose default tasks are not in the registry
        return [importlib.import_module(f"cleanrl.{script}").Args.env_id]
    if "pettingzoo" in script:
        pettingzoo = importlib.import_module("pettingzoo")
        specs = (pettingzoo.aec_registry if "turn_based" in script else pettingzoo.parallel_registry).values()
        return {f"{spec.name}_v{spec.version}" for spec in specs}
    if "envpool" in script or "procgen" in script:
        tasks = importlib.import_module("envpool").list_all_envs()
        return tasks if "envpool" in script else [task.removesuffix("Easy-v0").lower() for task in tasks]
    return gymnasium.registry


def benchmark_of(script):
    marks = [] if script.stem in ["ppo", "sac_her", "ppo_procgen", "mappo_pettingzoo"] else [pytest.mark.slow]
    return pytest.param(script, id=script.stem, marks=marks)


@pytest.mark.parametrize("script", list(map(benchmark_of, bundled_scripts())))
def test_each_script_has_a_benchmark_that_passes_flags_on(monkeypatch, script):
    put_on_path(monkeypatch, "cleanrl", f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m cleanrl.tools "$@"')
    further = ["--dry-run", "--backend", "slurm", "--track", "--output-dir", Path("out").resolve(), "--", "--bf16"]
    benchmark = [REPOSITORY / "benchmark" / f"{script.stem}.sh", *further]
    plan = subprocess.run(benchmark, cwd=REPOSITORY, capture_output=True, text=True, check=True).stdout
    commands = [shlex.split(line) for line in plan.splitlines() if not line.startswith("#")]
    assert len(commands) >= 6
    monkeypatch.syspath_prepend(REPOSITORY)
    known_ids = ids_for(script.stem)
    for command in commands:
        assert launch.script_of(command).name == script.name
        assert {"--track", "--bf16"} <= set(command)
        env_id = next(word for word in command if word.startswith("--env-id=")).removeprefix("--env-id=")
        assert env_id.removeprefix("benchmark.envs:") in known_ids

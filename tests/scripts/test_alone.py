"""A script is complete by itself, and the runner leaves none of it out."""

import ast
import json
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import pydantic
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from catalog import (
    FAMILIES,
    contents,
    edited,
    every_script,
    every_script_but_quickly,
    logged,
    one_script,
    result,
    scripts_where,
    tags_of,
)
from cleanrl.tools.agents import load_run
from onefile_runner.base.script import import_source
from onefile_runner.run.evaluation import limiting
from script_text import RESULT_SAVED
from text_edits import after


@every_script
def test_a_script_imports_nothing_of_ours_and_defines_nothing_unused(script):
    tree = ast.parse(script.path.read_text())
    imported = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    imported += [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    assert not [name for name in imported if name.startswith(("cleanrl", "onefile", "stable_baselines", "sb3"))]
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    assert defined - used <= {
        "make_task",
        "true_next_obs",
    }  # which lie below the marker, the same in all scripts


def without_the_runner(script):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "onefile_runner", None)
        module = import_source(script.path.read_bytes(), script.path)
    assert module.runner is None
    return module


def lines_that_need_not_run_with_the_runner(script):
    """Those that start a run alone, and the functions whose docstrings say that the runner replaces them."""
    lines = set()
    for node in ast.walk(ast.parse(script.path.read_text())):
        if not isinstance(node, ast.FunctionDef):
            continue
        if node.name in ("learn", "main") or "The runner replaces this" in (ast.get_docstring(node) or ""):
            lines |= set(range(node.lineno, node.end_lineno + 1))
    return lines


@contextmanager
def noting_lines(script):
    """Yields the numbers of the script's lines that execute within the block."""
    lines, file_name = set(), str(script.path)

    def note_line(frame, event, _):
        lines.add(frame.f_lineno)
        return note_line

    earlier = sys.gettrace()
    sys.settrace(lambda frame, *_: note_line if frame.f_code.co_filename == file_name else None)
    try:
        yield lines
    finally:
        sys.settrace(earlier)


def assert_no_line_is_left_out(script, wanted, executed):
    text = script.path.read_text().splitlines()
    left_out = wanted - executed - lines_that_need_not_run_with_the_runner(script)
    assert wanted
    assert not {number: text[number - 1] for number in sorted(left_out)}


def assert_same_alone(script, capsys, **settings):
    words = script.flags(**settings)
    with noting_lines(script) as lines_with_the_runner:
        assert script.module.main(words) == 0
    guarded = Path("run")
    alone = without_the_runner(script)
    flags = vars(replace(script.args(**settings), run_dir="alone"))
    args = alone.Args(**{name: flags[name] for name in vars(alone.Args())})
    capsys.readouterr()
    with noting_lines(script) as lines_alone:
        outcome = alone.learn(args)
    assert_no_line_is_left_out(script, lines_alone, lines_with_the_runner)
    assert capsys.readouterr().out.count("no checkpoints") == 1
    assert_close(torch.load("alone/model.pt"), torch.load(guarded / "model.pt"), rtol=0, atol=0)
    assert outcome == result(Path("alone")) | {"run_dir": str(Path.cwd() / "alone")}
    assert outcome["eval_returns"] == result(guarded)["eval_returns"]

    events = EventAccumulator("alone", size_guidance={"scalars": 0}).Reload()
    assert set(events.Tags()["scalars"]) == tags_of(guarded) - {"global_step", "wall_seconds", "eval/success"}
    for tag in set(events.Tags()["scalars"]) - {"charts/SPS", "episode/t_mean"}:  # timings
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(logged(guarded, tag), rel=1e-6), tag
    assert load_run("alone", trust=True).evaluate(1) == outcome["eval_returns"][:1]


@every_script_but_quickly(*FAMILIES, "ppo", "c51", "td3_continuous_action", "ppo_population", "ppo_atari_envpool", "bc")
def test_alone_it_learns_the_same_weights_bit_for_bit(script, capsys):
    settings = {"total_timesteps": 216 if script.has("buffer_size") else 256}
    assert_same_alone(script, capsys, **settings, **script.hasty)


@one_script
def test_with_the_runner_every_line_of_ppo_executes(script):
    """Its common part is that of every script."""
    statements = set()
    for function in ast.walk(ast.parse(script.path.read_text())):
        if isinstance(function, ast.FunctionDef):
            body = function.body[1:] if ast.get_docstring(function) else function.body
            statements |= {node.lineno for part in body for node in ast.walk(part) if isinstance(node, ast.stmt)}
    settings = {"anneal_clip": True, "target_kl": 1e-9, "track": True, "eval_frequency": 128, "eval_episodes": 1}
    with noting_lines(script) as executed:
        script.train("FrozenLake-v1", **settings)
        script.train("user_tasks:Robot", num_envs=1, run_dir="no time limit")
        script.train(hidden_sizes=[256, 256], total_timesteps=128, run_dir="several threads")
        agent, args = script.load(script.train("awkward_tasks:Year", {"length": 9}, run_dir="long episodes"))
        script.module.as_result(0, script.module.evaluate(agent, args, 1, on_step=limiting(5, id)))
        with suppress(ZeroDivisionError), pytest.MonkeyPatch.context() as patch:
            patch.setattr(gym.vector, "AsyncVectorEnv", lambda *_, **__: 1 / 0)  # its workers would take seconds
            script.train(async_envs=True, run_dir="async")
    assert_no_line_is_left_out(script, statements, executed)


@one_script
def test_a_line_added_to_the_end_of_a_run_takes_effect(script):
    saving = after(RESULT_SAVED, 'torch.save(self.agent.state_dict(), self.folder / "second.pt")')
    run = edited("ppo", saving).train(eval_frequency=128, total_timesteps=384)
    assert_close(torch.load(run / "second.pt"), torch.load(run / "model.pt"), rtol=0, atol=0)


@pytest.mark.slow
@scripts_where(lambda script: script.pixels or script.many_agents or script.name == "sac_her")
def test_alone_it_finds_its_default_task(script, capsys):
    settings = {"env_id": script.module.Args.env_id, "env_kwargs": {}, "total_timesteps": 216}
    assert_same_alone(script, capsys, **script.real_task() if script.pixels else settings | script.hasty)


@one_script
def test_a_copy_trains_in_an_empty_folder_with_nothing_of_ours_importable(script):
    shutil.copy(script.path, "mine.py")
    program = "import runpy, sys; sys.modules.update(onefile_runner=None, cleanrl=None); "
    program += "runpy.run_path('mine.py', run_name='__main__')"
    words = ["--total-timesteps", "1024", "--env-kwargs", '{"max_episode_steps": 7}']
    subprocess.run([sys.executable, "-c", program, *words], check=True)
    (alone,) = Path("runs").iterdir()
    assert result(alone)["eval_returns"] == [7] * 10
    assert script.module.main([*words, "--no-compile", "--run-dir", "guarded"]) == 0
    assert_close(torch.load(alone / "model.pt"), torch.load("guarded/model.pt"), rtol=0, atol=0)


@one_script
@pytest.mark.parametrize(
    "words",
    [
        *("--compile", "--bf16", "--resume", "--checkpoint-minutes 1", "--config a.toml", "--init-from a.pt"),
        *("--eval-frequency 5", "--stop-return 0", "--stop-patience 2", "--capture-video", "--wrappers a"),
    ],
)
def test_alone_it_refuses_a_flag_that_needs_the_runner(script, words, capsys):
    with pytest.raises(SystemExit) as stop:
        without_the_runner(script).main(words.split())
    assert (stop.value.code, contents(".")) == (2, {})
    assert words.split()[0] in capsys.readouterr().err


@one_script
def test_alone_it_frees_a_robot_for_the_evaluation_or_does_without(script):
    alone, words = without_the_runner(script), ["--env-id", "Robot-v0", "--num-envs", "1", "--total-timesteps", "128"]
    gym.register("Robot-v0", "user_tasks:Robot")
    for episodes in [2, 0]:
        assert alone.main([*words, "--eval-episodes", str(episodes), "--run-dir", f"run{episodes}"]) == 0
        assert result(Path(f"run{episodes}"))["eval_returns"] == [10] * episodes


@one_script
def test_alone_its_folder_stays_when_the_task_changes_directory(script, tmp_path):
    models = tmp_path / "models"
    models.mkdir()
    gym.register("Moving-v0", "awkward_tasks:Moving", kwargs={"directory": models})
    assert (
        without_the_runner(script).main(["--env-id", "Moving-v0", "--total-timesteps", "512", "--run-dir", "run"]) == 0
    )
    assert result(tmp_path / "run")["global_step"] == 512
    assert list(models.iterdir()) == []


@one_script
def test_alone_it_checks_bounds_and_overwrites_no_run(script, capsys):
    alone, words = without_the_runner(script), ["--total-timesteps", "512", "--eval-episodes", "1", "--run-dir", "run"]
    with pytest.raises(pydantic.ValidationError, match="less than or equal to 1"):
        alone.main([*words, "--gamma", "1.5"])
    assert alone.main(words) == 0
    before = contents("run")
    with pytest.raises(AssertionError, match="already holds a run"):
        alone.main(words)
    assert script.module.main([*words, "--resume"]) == 2
    assert "made without the runner" in capsys.readouterr().err
    assert contents("run") == before
    assert script.module.main(["--config", "run/args.json", "--init-from", "run", "--run-dir", "next"]) == 0
    assert json.loads(Path("next/args.json").read_text())["total_timesteps"] == 512

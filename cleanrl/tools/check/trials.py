"""Runs a script through its command line, and reads the results through its four public names."""

import dataclasses
import functools
import importlib.util
import itertools
import json
import multiprocessing.connection
import os
import runpy
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from cleanrl.tools.check import tasks
from cleanrl.tools.check.inputs import STOP_AT, has_teacher, is_offline, make_inputs, stop_at
from cleanrl.tools.check.variables import presume_changes
from cleanrl.tools.errors import BadInput
from cleanrl.tools.run_folder import open_run
from cleanrl.tools.scripts import script_errors
from onefile_runner.api.basics import read_command_line
from onefile_runner.api.training import last_step, load_weights
from onefile_runner.errors import flag

# Settings under which tiny tasks are learned in seconds. A script is given those that it has flags for.
QUICK_SETTINGS = {
    "gamma": 0.9,
    "learning_rate": 3e-3,
    "policy_lr": 1e-3,
    "q_lr": 2e-3,
    "num_envs": 4,
    "local_num_envs": 4,
    "num_seeds": 1,  # of a population
    "num_steps": 64,
    "num_minibatches": 4,
    "update_epochs": 4,
    "buffer_size": 10_000,
    "batch_size": 64,
    "learning_starts": 200,
    "train_frequency": 1,
    "update_frequency": 1,
    "target_network_frequency": 20,
    "tau": 0.5,
    "n_step": 2,  # three would reach the delayed reward without the target network
    "alpha": 0.2,
    "exploration_noise": 1.0,
    "end_noise": 0.7,
    "conv_channels": 8,
    "max_shift": 0.0,  # the tiny tasks' images are random patterns, which a shift turns into others
    "renorm_momentum": 0.9,
    "critic_width": 64,
    "n_critics": 2,
    "n_atoms": 25,
    "v_min": -12.0,
    "v_max": 12.0,
    "sequence_length": 4,
    "frame_stack": 1,
    "int_coef": 0.01,
    "num_iterations_obs_norm_init": 1,
    "adv_norm_fullbatch": False,  # once a task is solved, the advantages are noise, which this would magnify
    "n_iteration": 4,
    "e_policy": 4,
    "v_value": 4,
    "e_auxiliary": 1,
    "num_aux_rollouts": 1,
    "init_lr": 2e-3,
    "init_ent_coef": 0.01,
    "trxl_dim": 24,
    "trxl_num_heads": 2,
    "trxl_num_layers": 1,
    "trxl_memory_length": 4,
    "layer_width": 32,
    "latent_groups": 2,
    "num_bins": 31,
    "symlog_limit": 3.0,
    "plan_iterations": 2,
    "num_samples": 16,
    "num_policy_samples": 4,
    "num_elites": 4,
    "return_span": 0.0,  # the tasks' rewards are of order 1 as they are
    "teacher_steps": 32,
    "offline_steps": 30,
    "teacher_eval_episodes": 1,
    "eval_frequency": 0,
    "eval_episodes": 1,
    "compile": False,
    "device": "cpu",
}

# The environments that show a task to scripts which do not take it as it is. They are offered in this order.
DISGUISES = {
    "goal": tasks.env_id(tasks.WithGoal),
    "pixels": tasks.env_id(tasks.WithPixels),
    "agents": "cleanrl.tools.check.parallel_tasks:SideBySide-v0",
    "agents with pixels": "cleanrl.tools.check.parallel_tasks:PixelsSideBySide-v0",
    "states": tasks.env_id(tasks.WithStates),
    "agents in turns": "cleanrl.tools.check.parallel_tasks:InTurns-v0",
}


class Crashed(Exception):
    """The script ended with an unexpected status. The message is the end of its output."""


class Refused(BadInput):
    """The script ended with status 2, and said why."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the script refused its flags: {cause}")
        self.cause = cause


class NotJudged(str):
    """In the place of a symptom: why a property could not be tested."""


def quick_settings(script: ModuleType) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(script.Args)}
    settings = {name: value for name, value in QUICK_SETTINGS.items() if name in names}
    if "num_steps" in names and "num_minibatches" not in names:  # one gradient step a rollout, so make them short
        settings["num_steps"] = 8
    if "exploration_noise" in names and "policy_frequency" in names:
        settings["policy_frequency"] = 10  # or a deterministic actor runs to a bound before its critic knows which
    if "learning_rate" in names and names & {"frame_stack", "num_levels"}:
        settings["learning_rate"] = 1e-3  # a deep network of ReLUs dies of larger steps
    if "policy_checkpoints" in names:
        settings["learning_rate"] = 1e-3  # an actor on embeddings of a fixed size runs to a bound all the sooner
    if "baseline_lr" in names:
        settings["learning_rate"] = 1e-3  # or a few lucky episodes can settle REINFORCE on a wrong door for good
    if {"sequence_length", "buffer_size"} <= names:
        settings["batch_size"] = 16  # it counts sequences
    if {"conv_channels", "hidden_sizes"} <= names:
        settings["hidden_sizes"] = [64, 64]
    if {"dataset_id", "hidden_size"} <= names:
        settings["hidden_size"] = 64
    if "start_e" in names and not names & {"buffer_size", "num_steps"}:
        settings["learning_rate"] = 0.5  # the entries of a table do not disturb each other
    return settings


def as_flags(settings: dict[str, Any]) -> list[str]:
    words = []
    for name, value in settings.items():
        text = json.dumps(value) if isinstance(value, dict | list) else value
        words.append(f"{flag(name)}={text}")
    return words


@dataclasses.dataclass(frozen=True)
class TaskForm:
    """The form in which a script takes the tiny tasks."""

    continuous: bool
    disguise: str = ""  # a key of DISGUISES, if it needs one

    @property
    def with_goal(self) -> bool:
        return self.disguise == "goal"

    @property
    def pixels(self) -> bool:
        return "pixels" in self.disguise

    @property
    def many_agents(self) -> bool:
        return "agents" in self.disguise

    def pose(self, env_id: str, env_kwargs: dict[str, Any]) -> dict[str, Any]:
        """The flags that give the script this environment."""
        if self.disguise:
            return {"env_id": DISGUISES[self.disguise], "env_kwargs": {"task": env_id, **env_kwargs}}
        return {"env_id": env_id, "env_kwargs": env_kwargs}


def task_form(script: ModuleType) -> TaskForm:
    """Offer the script each form, and see which it accepts."""
    reasons = []
    for disguise, continuous in itertools.product(["", *DISGUISES], [False, True]):
        form = TaskForm(continuous, disguise)
        if form.many_agents and not importlib.util.find_spec("pettingzoo"):
            continue
        settings = quick_settings(script) | form.pose(tasks.env_id(tasks.Walk), {"continuous": continuous})
        try:
            with script_errors(script):
                script.make_envs(script.Args(**settings)).close()
        except BadInput as error:
            reasons.append(str(error))
        else:
            return form
    raise BadInput(f"this script takes none of the tiny tasks, so it cannot be checked: {reasons[1]}")


def start_method() -> str:
    """Windows cannot fork, and macOS's libraries may crash in a process that was forked after they had loaded."""
    return "forkserver" if sys.platform == "linux" else "spawn"


def run_as_main(command: list[str], log: Path, variables: dict[str, str]) -> None:
    """What `python SCRIPT FLAGS > LOG` does, in a process that has already imported torch."""
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(variables)
    if STOP_AT in variables or tasks.STOP_AFTER in variables:
        presume_changes()
    if STOP_AT in variables:
        stop_at(int(variables[STOP_AT]))
    sys.argv = command
    sys.path.insert(0, str(Path(command[0]).parent))
    runpy.run_path(command[0], run_name="__main__")


class Trials:
    """Trains one script in `folder`. Several threads may do so at once.

    `own_task` holds the flags of the user's own task, if that is to take the place of the tiny tasks.
    """

    def __init__(
        self,
        script: ModuleType,
        folder: Path,
        seed: int,
        effort: float,
        flags: list[str],
        own_task: dict[str, Any] | None = None,
    ) -> None:
        self.script = script
        self.folder = folder
        self.effort = effort
        self.flags = flags
        self.own_task = own_task
        self.settings = quick_settings(script) | {"seed": seed}
        self.context: Any = multiprocessing.get_context(start_method())
        self.context.set_forkserver_preload([f"{__package__}.preload"])
        self.processes: list[Any] = []
        self.is_killed = False
        # Starting a process collects the others' exit statuses. Of two threads that read one at once, one gets 255.
        self.collecting = threading.Lock()
        self.preparing = threading.Lock()  # several runs may share one data set
        self.task_of_walks = own_task or self.pose(tasks.Walk)

    @functools.cached_property
    def form(self) -> TaskForm:
        return task_form(self.script)

    def pose(self, task: type[tasks.Task], **env_kwargs: Any) -> dict[str, Any]:
        return self.form.pose(tasks.env_id(task), env_kwargs | {"continuous": self.form.continuous})

    def steps(self, work: float) -> int:
        """A budget. Scripts with replay update at every step, and so need fewer steps than those with rollouts."""
        if is_offline(self.script):
            return round(150 * work * self.effort)
        if "learning_starts" in self.settings:
            warm_up = self.settings.get("teacher_steps", 0) + self.settings["learning_starts"]
            return warm_up + round(300 * work * self.effort)
        if not hasattr(self.script.Args, "num_steps") and "num_envs" not in self.settings:
            return round(800 * work * self.effort)  # it updates after each step or episode
        return max(round(2560 * work * self.effort), 512)

    def words(self, work: float, fixed: dict[str, Any]) -> list[str]:
        """A trial's flags. The user's win over the quick settings, and the `fixed` ones over the user's."""
        settings = self.settings | {"total_timesteps": self.steps(work)}
        return [*as_flags(settings), *self.flags, *as_flags(fixed)]

    def args_of(self, words: list[str]) -> Any:
        with script_errors(self.script):
            return self.script.Args(**read_command_line(self.script.Args, words))

    def args_of_a_walk(self) -> Any:
        return self.args_of(self.words(1, self.task_of_walks))

    def train(
        self,
        name: str,
        task: type[tasks.Task],
        work: float,
        favourites: list[int] | None = None,
        fixed: dict[str, Any] | None = None,
        **env_kwargs: Any,
    ) -> Path:
        """Train on a task with a known answer, and return the run's folder. `favourites` are as in `make_inputs`."""
        words = self.words(work, self.pose(task, **env_kwargs) | (fixed or {}))
        words += self.inputs(name, words, round(600 * min(work, 1)), favourites)
        return self.run(name, words, {})

    def walk(self, name: str, work: float, stop_early: bool = False, fixed: dict[str, Any] | None = None) -> Path:
        """Start or continue a run that is to be compared with another: on `Walk`, or on the user's own task."""
        words = self.words(work, self.task_of_walks | (fixed or {}))
        words += self.inputs("walk", words, 480)
        return self.run(name, words, self.early_stop(self.args_of(words)) if stop_early else {})

    def early_stop(self, args: Any) -> dict[str, str]:
        """The environment variable by which a run is sent SIGTERM on its way."""
        if self.own_task or is_offline(self.script):
            return {STOP_AT: str(max(last_step(args) // 2, getattr(args, "learning_starts", 0) + 50))}
        num_envs = getattr(args, "local_num_envs", None) or getattr(args, "num_envs", 1)
        share = 0.4 if self.form.many_agents else 0.7  # an agent that has left takes no steps
        return {tasks.STOP_AFTER: str(round(share * last_step(args) / num_envs))}

    def inputs(self, name: str, words: list[str], steps: int, favourites: list[int] | None = None) -> list[str]:
        """The flags for a data set or a teacher, if the script needs one. On their own task, users may bring it."""
        if not (is_offline(self.script) or has_teacher(self.script)):
            return []
        if self.own_task and read_command_line(self.script.Args, words).keys() & {"dataset_id", "teacher_run"}:
            return []
        place = self.folder / "inputs" / name
        with self.preparing:
            return as_flags(make_inputs(self.script, self.args_of(words), place, steps, favourites))

    def run(self, name: str, words: list[str], variables: dict[str, str]) -> Path:
        """`variables` are for the process's environment; any at all stop the run early."""
        run_dir = self.folder / name
        log = self.folder / f"{name}.log"
        command = [str(self.script.__file__), *words, *as_flags({"run_dir": run_dir, "resume": True})]
        process = self.context.Process(target=run_as_main, args=(command, log, variables))
        with self.collecting:
            if self.is_killed:
                raise Crashed("The check is over.")
            process.start()
            self.processes.append(process)
        multiprocessing.connection.wait([process.sentinel])
        with self.collecting:
            process.join()
        last_lines = log.read_text(errors="replace").splitlines()[-15:]
        if process.exitcode == 2 and last_lines:
            raise Refused(last_lines[-1].removeprefix("error: "))
        if process.exitcode != (143 if variables else 0):
            raise Crashed("\n".join([f"In the trial '{name}' it exited with status {process.exitcode}:", *last_lines]))
        return run_dir

    def kill(self) -> None:
        with self.collecting:
            self.is_killed = True
            for process in self.processes:
                process.kill()

    def passes(self, run_dir: Path, exam: int | str, **env_kwargs: Any) -> bool:
        """Whether the trained agent makes the right choice in one situation of its task."""
        args = self.script.Args(**open_run(run_dir).agents_args)
        args.env_kwargs |= {"exam": exam, **env_kwargs}
        envs = self.script.make_envs(args, evaluation=True)
        agent = self.script.Agent(args, envs)
        envs.close()
        load_weights(agent, torch.load(run_dir / "model.pt", map_location="cpu", weights_only=True))
        return self.script.evaluate(agent, args, 1)[0] > 0.5


def history(run_dir: Path) -> list[dict[str, float]]:
    """A run's metrics, timings aside."""
    timings = {"wall_seconds", "charts/SPS", "episode/t_mean"}
    rows = open_run(run_dir).metrics()
    return [{tag: value for tag, value in row.items() if tag not in timings} for row in rows]


def first_difference(one: Path, other: Path) -> str | None:
    """Where two runs part, or None if their metrics and final weights are the same bit for bit."""
    rows = history(one)
    other_rows = history(other)
    for row, other_row in zip(rows, other_rows, strict=False):
        for tag in row | other_row:
            ours = row.get(tag)
            theirs = other_row.get(tag)
            if ours != theirs and repr(ours) != repr(theirs):  # a diagnostic may be NaN in both
                return f"{tag} differs at step {row['global_step']}"
    if len(rows) != len(other_rows):
        return f"one logged {len(rows)} rows and the other {len(other_rows)}"
    weights, other_weights = [torch.load(run / "model.pt", weights_only=True) for run in (one, other)]
    unequal = [name for name in weights if not torch.equal(weights[name], other_weights[name])]
    return f"the final {unequal[0]} differs" if unequal else None

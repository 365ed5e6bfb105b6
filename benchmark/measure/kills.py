"""Kill runs at random moments, resume them, and compare their weights and metrics with runs that were left alone.

    python benchmark/measure/kills.py --kills 1000 --jobs 2 --output benchmark/results/kills/kills.json

Each start is a real process that runs the script's command line. It is forked from this one, which has imported torch,
so a kill costs about a second. It needs Linux or macOS, a C++ compiler and every extra. It exits 1 if a run differs.
"""

import argparse
import gc
import importlib
import itertools
import json
import math
import multiprocessing.resource_tracker
import os
import random
import re
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from kill_cases import Case, all_cases
from torch.utils._pytree import tree_flatten

from cleanrl.tools.check.trials import first_difference, history, run_as_main
from onefile_runner.api.training import installed_packages

PRELOADED = ["cleanrl.tools.check.preload", "gymnasium.envs.mujoco", "ale_py"]
PACKAGES = ["torch", "gymnasium", "ale-py", "envpool"]  # whose versions are kept
# How a process is ended, and how often. Only SIGKILL is sent before the first checkpoint, or aimed at a write.
WAYS = {"starting": 2, "training": 10, "writing": 5, "SIGTERM": 2, "SIGINT": 1}
PATIENCE_SECONDS = 1800
MOST_FAILURES = 10


class Failure(Exception):
    """A run did not keep the manual's promise."""


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise Failure(complaint)


def in_own_group(command: list[str], log: Path, variables: dict[str, str]) -> None:
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored
    run_as_main(command, log, variables)


class Start:
    """One start of a command: a process for each rank, each with its workers."""

    def __init__(self, case: Case, flags: list[str], log: Path) -> None:
        self.log, self.began = log, time.monotonic()
        variables: list[dict[str, str]] = [{}]
        if case.ranks > 1:  # what torchrun would set
            with socket.create_server(("127.0.0.1", 0)) as server:
                shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
            shared |= {"WORLD_SIZE": str(case.ranks), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
            variables = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(case.ranks)]
        self.processes = []
        sys.stdout.flush()
        for rank, own in enumerate(variables):
            arguments = ([*case.command, *flags], log.with_suffix(f".rank{rank}") if rank else log, own)
            self.processes.append(multiprocessing.get_context("fork").Process(target=in_own_group, args=arguments))
            self.processes[-1].start()

    def wait_for(self, condition: Callable[[], Any], pause: float = 0.02) -> None:
        while self.processes[0].is_alive() and not condition():
            if time.monotonic() > self.began + PATIENCE_SECONDS:
                self.send(signal.SIGKILL)
                raise Failure(f"it hangs; see {self.log}")
            time.sleep(pause)

    def send(self, number: int) -> None:
        for process in self.processes:
            try:
                os.killpg(process.pid or 0, number)
            except ProcessLookupError:  # it has ended, or has no group yet
                if process.is_alive():
                    os.kill(process.pid or 0, number)

    def status(self, allowed: list[int]) -> int:
        for process in self.processes:
            process.join(PATIENCE_SECONDS)
        status = self.processes[0].exitcode
        if status is None or status not in allowed:
            self.send(signal.SIGKILL)
            raise Failure(f"it exited with status {status}; see {self.log}")
        return status


def written_at(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return 0


@dataclass
class Trial:
    """One run that is left alone, and the same run killed again and again."""

    case: Case
    seed: int
    folder: Path
    chance: random.Random
    kills: Counter[str] = field(default_factory=Counter)
    starts: int = 0
    starting_seconds: float = 0.0  # from a start to its first checkpoint, the last time

    def start(self, name: str, *flags: str) -> Start:
        self.starts += 1
        flags = (f"--seed={self.seed}", f"--run-dir={self.folder / name}", "--resume", *flags)
        return Start(self.case, list(flags), self.folder / f"{self.starts}.log")

    def run(self) -> None:
        whole = self.start("whole")
        whole.status(allowed=[0])
        # The rows of the second half were logged when all had been compiled.
        rows = [json.loads(line) for line in (self.folder / "whole" / "metrics.jsonl").read_text().splitlines()]
        training_seconds = 2 * (rows[-1]["wall_seconds"] - rows[len(rows) // 2]["wall_seconds"])
        self.starting_seconds = max(time.monotonic() - whole.began - training_seconds, 0)
        stretch = training_seconds / self.case.kills
        while self.kills.total() < 2 * self.case.kills:
            (way,) = self.chance.choices(list(WAYS), list(WAYS.values()))
            delay = self.chance.uniform(0, self.starting_seconds if way == "starting" else 2 * stretch)
            if not self.kill(way, delay, checkpoint_seconds=stretch / 2):
                break
            # Spread the kills over the whole run, however much the checkpoints and the machine's load slow it.
            is_behind = (
                max(self.resumed_at(), default=0) < rows[-1]["global_step"] * self.kills.total() / self.case.kills
            )
            stretch *= 1.2 if is_behind else 1 / 1.2
        self.start("killed").status(allowed=[0])
        self.judge()

    def resumed_at(self) -> list[int]:
        outputs = "".join(log.read_text() for log in self.folder.glob("*.log"))
        return [int(step.replace(",", "")) for step in re.findall(r"Resuming from step ([\d,]+)", outputs)]

    def kill(self, way: str, delay: float, checkpoint_seconds: float) -> bool:
        """Start the run and end it. Returns False if it finished first."""
        checkpoint, partial = (self.folder / "killed" / name for name in ["checkpoint.pt", "checkpoint.pt.partial"])
        earlier, earlier_partial = written_at(checkpoint), written_at(partial)
        start = self.start("killed", f"--checkpoint-minutes={checkpoint_seconds / 60}")
        deadline = start.began + delay if way == "starting" else math.inf
        start.wait_for(lambda: written_at(checkpoint) != earlier or time.monotonic() > deadline)
        if way != "starting":
            self.starting_seconds = time.monotonic() - start.began
        if way == "writing":
            start.wait_for(partial.exists, pause=0.001)
        elif way != "starting":
            start.processes[0].join(delay)
        number = getattr(signal, way, signal.SIGKILL)
        start.send(number)
        status = start.status(allowed=[0, -number, 128 + number])
        if status == 0 or (self.folder / "killed" / "result.json").exists():
            return False
        if number != signal.SIGKILL:
            self.kills[way] += 1
        elif written_at(partial) not in (0, earlier_partial):
            self.kills["SIGKILL in mid-checkpoint"] += 1
        else:
            self.kills["SIGKILL"] += 1
        return True

    def judge(self) -> None:
        whole, killed = self.folder / "whole", self.folder / "killed"
        outputs = [log.read_text() for log in self.folder.glob("*.log")]
        require(not any("would lose" in output for output in outputs), "it warns of state that a resume would lose")
        restarts = ["episodes restart" in output for output in outputs if "Resuming" in output and "Training" in output]
        if not self.case.is_exact:
            require(progress(whole) == progress(killed), "its updates are not those of a whole run")
            require(all(restarts), "it does not say that episodes restart")
            return
        for name in ["", *(learner.name for learner in whole.glob("learner-*"))]:  # a population has those
            difference = first_difference(whole / name, killed / name)
            require(difference is None, f"{difference} {name}")
        difference = other_difference(whole, killed)
        require(difference is None, f"{difference}")
        require(not any(restarts), "it says that episodes restart")


def load(path: Path) -> Any:
    """To the CPU, since a process that has used CUDA cannot be forked."""
    return torch.load(path, map_location="cpu", weights_only=True)


def other_difference(whole: Path, killed: Path) -> str | None:
    """What `first_difference` leaves out: optimizers, buffers, generators, the best weights and the final scores."""
    runs = []
    for run in [whole, killed]:
        checkpoint = load(run / "checkpoint.pt")
        result = json.loads((run / "result.json").read_text()) | {"wall_seconds": None}
        checkpoint["pieces"].pop("ranks", None)  # which holds what is compared here only for rank 0
        for learner in checkpoint["pieces"].get("population", {}).get("learners", []):
            del learner["log_sizes"]  # which depend on the timings in the logs
        others = {"rng": checkpoint["rng"], "best.pt": load(run / "best.pt"), "result.json": result}
        runs.append(checkpoint["pieces"] | others)
    return next((f"{name} differs" for name in runs[0] if not is_same(runs[0][name], runs[1][name])), None)


def is_same(one: Any, other: Any) -> bool:
    (leaves, layout), (other_leaves, other_layout) = tree_flatten(one), tree_flatten(other)
    pairs = zip(leaves, other_leaves, strict=True)
    return layout == other_layout and all(a.equal(b) if torch.is_tensor(a) else a == b for a, b in pairs)


def progress(run: Path) -> list[Any]:
    """What holds even where games restart: each update is made and logged once, at its step, with its learning rate."""
    updates = [row for row in history(run) if any(tag.startswith("losses/") for tag in row)]
    pieces = load(run / "checkpoint.pt")["pieces"]
    optimizers = [piece["state"] for name, piece in pieces.items() if name.endswith("optimizer")]
    counts = [int(weight["step"]) for state in optimizers for weight in state.values()]
    return [[(row["global_step"], row.get("charts/learning_rate")) for row in updates], counts]


def run_trial(case: Case, seed: int) -> dict[str, Any]:
    """The folder of a trial that fails is kept."""
    trial, failure = (
        Trial(case, seed, Path(tempfile.mkdtemp(prefix="kills-")), random.Random(f"{case.name} {seed}")),
        None,
    )
    began = sum(os.times()[:4])
    try:
        trial.run()
        shutil.rmtree(trial.folder)
    except Failure as error:
        failure = str(error)
    cost, verdict = sum(os.times()[:4]) - began, f"FAILED in {trial.folder}: {failure}" if failure else "ok"
    print(f"{case.name}, seed {seed}: {trial.kills.total()} kills, {cost:.0f} s of CPU, {verdict}", flush=True)
    return {"case": case.name, "seed": seed, "is_exact": case.is_exact, "kills": trial.kills, "failure": failure}


def summarize(trials: list[dict[str, Any]]) -> dict[str, Any]:
    kills = sum((Counter(trial["kills"]) for trial in trials), Counter[str]())
    return {
        "packages": {name: version for name, version in installed_packages().items() if name in PACKAGES},
        "kills": kills.total(),
        "kills_by_kind": dict(kills),
        "kills_of_exact_cases": sum(sum(trial["kills"].values()) for trial in trials if trial["is_exact"]),
        "failures": sum(trial["failure"] is not None for trial in trials),
        "trials": trials,
    }


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100, help="start no run after this many (default: 100)")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time (default: 1)")
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases whose names match")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    parser.add_argument("--seed", type=int, default=1, help="of the first round of the cases; each round has the next")
    parser.add_argument("--output", type=Path, help="a JSON file of results; one that exists is continued")
    options = parser.parse_args(words)
    cases = [replace(case, words=[f"--device={options.device}", *case.words]) for case in all_cases(options.only)]
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if not cases:
        parser.error(f"--only {options.only} matches no case; see kill_cases.py")
    for module in PRELOADED:
        importlib.import_module(module)
    if options.device == "cpu":  # it looks for a GPU, after which no forked process can use one
        importlib.import_module("torch._inductor.compile_fx")
    multiprocessing.resource_tracker.ensure_running()  # here no kill reaches it, so it clears up after the workers
    gc.freeze()

    trials = json.loads(options.output.read_text())["trials"] if options.output and options.output.exists() else []
    earlier = {(trial["case"], trial["seed"]) for trial in trials}
    rounds = ((case, seed) for seed in itertools.count(options.seed) for case in cases)
    plan = ((case, seed) for case, seed in rounds if (case.name, seed) not in earlier)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        running = {pool.submit(run_trial, *pair) for pair in itertools.islice(plan, options.jobs)}
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            trials += [future.result() for future in done]
            summary = summarize(trials)
            if options.output:
                options.output.parent.mkdir(parents=True, exist_ok=True)
                options.output.write_text(json.dumps(summary, indent=1) + "\n")
            if summary["kills"] < options.kills and summary["failures"] < MOST_FAILURES:
                running |= {pool.submit(run_trial, *pair) for pair in itertools.islice(plan, len(done))}
    gc.unfreeze()
    print(f"{summary['kills']} kills in {len(trials)} runs, of which {summary['failures']} failed.")
    return 1 if summary["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())

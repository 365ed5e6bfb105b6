"""Time our scripts beside Stable-Baselines3 or sb3-contrib (and SBX, where it is installed), and print the ratios.

Every contender runs in a process of its own, pinned to one core, with equal hyperparameters and its logging on. Its
speed is taken after a warm-up. Contenders take turns and each ratio is formed within one round, so a machine whose
speed drifts affects both sides. Run it while nothing else does:

    python benchmark/measure/speed.py
    python benchmark/measure/speed.py --contenders release compiled --compile-cache runs/compile-cache

The contender `release` is our own script at an earlier git revision, compiled.
"""

import argparse
import importlib.metadata
import importlib.util
import io
import json
import os
import platform
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BASELINE = "SB3"
RELEASE = "release"
# Each contender's name in the table, by its name on the command line.
CONTENDERS = {
    "sb3": BASELINE,
    "sbx": "SBX",
    "release": RELEASE,
    "compiled": "compiled",
    "eager": "--no-compile",
    "bf16": "compiled, --bf16",
}
OUR_FLAGS = {
    RELEASE: ["--compile"],
    "compiled": ["--compile"],
    "--no-compile": ["--no-compile"],
    "compiled, --bf16": ["--compile", "--bf16"],
}


@dataclass
class Task:
    script: str
    env_id: str
    warm_up: int  # steps before the timing starts
    steps: int  # steps that are timed, for the peers
    speed_up: int  # ours are timed on this many times more, so that all run about as long
    learning_starts: int = 0  # shortened, for the scripts that have it
    with_bf16: bool = False
    peer: str = "stable_baselines3"  # the package that has SB3's version of the algorithm

    @property
    def flags(self) -> list[str]:
        flags = ["--learning-starts", str(self.learning_starts)] if self.learning_starts else []
        if self.script == "dqn_atari":  # mostly greedy, as in nine tenths of a real run, and a buffer that SB3 can hold
            flags += ["--exploration-fraction", "0.01", "--buffer-size", "100000"]
        return flags


# The peers' hyperparameters are in peers.py, which takes them from each script's defaults.
TASKS = {
    "ppo-cartpole": Task("ppo", "CartPole-v1", 10_240, 40_960, 3),
    "ppo-halfcheetah": Task("ppo_continuous_action", "HalfCheetah-v5", 2_048, 6_144, 3),
    "dqn-cartpole": Task("dqn", "CartPole-v1", 2_000, 15_000, 3, learning_starts=1_000),
    "sac-halfcheetah": Task(
        "sac_continuous_action", "HalfCheetah-v5", 400, 400, 1, learning_starts=300, with_bf16=True
    ),
    "a2c-cartpole": Task("a2c", "CartPole-v1", 8_000, 48_000, 2),
    "ppo-lstm-cartpole": Task("ppo_lstm", "CartPole-v1", 1_024, 3_072, 8, peer="sb3_contrib"),
    "td3-halfcheetah": Task("td3_continuous_action", "HalfCheetah-v5", 400, 600, 1, learning_starts=300),
    "tqc-halfcheetah": Task(
        "tqc_continuous_action", "HalfCheetah-v5", 300, 100, 1, learning_starts=290, peer="sb3_contrib"
    ),
    "ppo-pong": Task("ppo_atari", "PongNoFrameskip-v4", 1_024, 2_048, 1, with_bf16=True),
    "dqn-pong": Task("dqn_atari", "PongNoFrameskip-v4", 400, 800, 1, learning_starts=300),
}


@dataclass
class Timing:
    steps_per_second: float
    start_up: float  # seconds from the launch until the warm-up had ended, less what those steps take at full speed
    peak_megabytes: float


def launch(command: list[str], folder: Path, compile_cache: Path) -> tuple[float, float]:
    """Run a command on one core. Returns the time of its launch, and its peak memory in megabytes."""
    variables = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "TORCHINDUCTOR_CACHE_DIR": str(compile_cache)}
    variables["TMPDIR"] = str(compile_cache)  # torch keeps its precompiled headers here
    with (folder / "output.log").open("w+") as log:
        launched = time.time()
        process = subprocess.Popen(command, cwd=folder, env=os.environ | variables, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()}")
    return launched, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def time_ours(
    task: Task, flags: list[str], scale: float, folder: Path, compile_cache: Path, root: Path = ROOT
) -> Timing:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    total = task.warm_up + round(task.steps * task.speed_up * scale)
    command = [sys.executable, str(root / "cleanrl" / f"{task.script}.py"), "--env-id", task.env_id, *task.flags]
    command += ["--total-timesteps", str(total), "--eval-frequency", "0", "--eval-episodes", "1", "--run-dir", "run"]
    launched, peak = launch([*command, *flags], folder, compile_cache)
    # charts/SPS is logged just after an update, so between two of its entries lie whole iterations.
    events = EventAccumulator(str(folder / "run"), size_guidance={"scalars": 0}).Reload().Scalars("charts/SPS")
    first, *_, last = [event for event in events if event.step >= task.warm_up]
    speed = (last.step - first.step) / (last.wall_time - first.wall_time)
    return Timing(speed, first.wall_time - launched - (first.step - task.learning_starts) / speed, peak)


def time_peer(task: Task, library: str, scale: float, folder: Path) -> Timing:
    command = [sys.executable, str(HERE / "speed_peer.py"), library, task.script, task.env_id, str(task.warm_up)]
    launched, peak = launch([*command, str(round(task.steps * scale)), *task.flags], folder, folder)
    report = json.loads((folder / "timing.json").read_text())
    speed = report["steps"] / (report["ended"] - report["started"])
    return Timing(speed, report["started"] - launched - (task.warm_up - task.learning_starts) / speed, peak)


def has_bfloat16() -> bool:
    """Whether this CPU has the instructions. Without them --bf16 is many times slower."""
    import torch

    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def export_release(revision: str, folder: Path) -> None:
    """Put the cleanrl/ of a git revision into `folder`."""
    mend = "name another with --release, or leave it out of --contenders"
    try:
        archive = subprocess.run(["git", "archive", revision, "cleanrl"], cwd=ROOT, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        raise SystemExit(f"git cannot export the release {revision} from {ROOT}; {mend}") from None
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")


def can_run(name: str, task: Task) -> bool:
    if name == "SBX":
        is_in_sbx = task.script not in ("a2c", "ppo_lstm", "ppo_atari", "dqn_atari")
        return is_in_sbx and bool(importlib.util.find_spec("sbx"))
    if name == "compiled, --bf16":
        return task.with_bf16 and has_bfloat16()
    return True


def measure(task: Task, options: argparse.Namespace, release: Path) -> dict[str, list[Timing]]:
    """Each contender's timings, one a round. Without --compile-cache, the first round compiles."""
    names = [name for key, name in CONTENDERS.items() if key in options.contenders and can_run(name, task)]
    timings: dict[str, list[Timing]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as empty_cache:
        caches = (options.compile_cache or Path(empty_cache)).resolve()
        for _ in range(options.rounds):
            for name in names:
                with tempfile.TemporaryDirectory() as folder:
                    if name in OUR_FLAGS:
                        # With one cache, the release would pay for what both compile, and shorten our start-up.
                        root, cache = (release, caches / "release") if name == RELEASE else (ROOT, caches / "ours")
                        cache.mkdir(parents=True, exist_ok=True)
                        timing = time_ours(task, OUR_FLAGS[name], options.scale, Path(folder), cache, root)
                    else:
                        timing = time_peer(task, task.peer if name == BASELINE else "sbx", options.scale, Path(folder))
                timings[name].append(timing)
    return timings


def ratio(timings: dict[str, list[Timing]], name: str, other: str) -> str:
    """How many times faster one contender is than another: the median of the rounds, and their range."""
    if other not in timings:
        return "-"
    if name == other:
        return "1"
    pairs = zip(timings[name], timings[other], strict=True)
    ratios = [ours.steps_per_second / theirs.steps_per_second for ours, theirs in pairs]
    return f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f}-{max(ratios):.2f})"


def table_rows(task_name: str, timings: dict[str, list[Timing]]) -> list[str]:
    rows = []
    for name, own in timings.items():
        later = own[1:] or own
        cells = [
            task_name,
            name,
            f"{statistics.median(timing.steps_per_second for timing in own):,.0f}",
            ratio(timings, name, BASELINE),
            ratio(timings, name, RELEASE),
            f"{own[0].start_up:.0f}",
            f"{statistics.median(timing.start_up for timing in later):.0f}",
            f"{max(timing.peak_megabytes for timing in later):,.0f}",
        ]
        rows.append(f"| {' | '.join(cells)} |")
    return rows


def print_heading(options: argparse.Namespace) -> None:
    packages = ["torch", "gymnasium", *(["stable-baselines3"] if "sb3" in options.contenders else [])]
    versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
    if "release" in options.contenders:
        versions.append(f"release {options.release}")
    print(f"{platform.machine()}, Python {platform.python_version()}, {', '.join(versions)}\n")
    speeds = "Steps/s | Times SB3 (range) | Times the release (range)"
    print(f"| Task | Contender | {speeds} | First start-up, s | Later start-ups, s | Peak MB |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rounds", type=int, default=3, help="the table gives the median and the range")
    parser.add_argument("--scale", type=float, default=1.0, help="time this many times the usual number of steps")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--release", default="275ddca", metavar="REVISION", help="the git revision (%(default)s)")
    parser.add_argument("--compile-cache", type=Path, metavar="DIR", help="keep compiled code here for the next time")
    options = parser.parse_args()
    if options.rounds < 1 or not options.scale >= 0.5:
        parser.error("--rounds must be at least 1, and --scale at least 0.5")
    if {"sb3", "sbx"} & set(options.contenders) and not importlib.util.find_spec("sb3_contrib"):
        parser.error("Stable-Baselines3 or sb3-contrib is missing: pip install '.[benchmark]'")
    if hasattr(os, "sched_setaffinity"):  # children inherit it
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    with tempfile.TemporaryDirectory() as release:
        if "release" in options.contenders:
            export_release(options.release, Path(release))
        print_heading(options)
        for name in options.tasks:
            print("\n".join(table_rows(name, measure(TASKS[name], options, Path(release)))), flush=True)


if __name__ == "__main__":
    main()

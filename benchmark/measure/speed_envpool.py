"""Time ppo_atari_envpool.py beside ppo_atari.py on Pong, on all cores: the games alone, and the whole of training.

Contenders take turns, and each ratio is formed within one round. Run it while nothing else does:

    python benchmark/measure/speed_envpool.py
"""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path

from script_flags import script_and_args
from speed import Task, time_ours

CONTENDERS = [
    ("ppo_atari", "PongNoFrameskip-v4", []),
    ("ppo_atari", "PongNoFrameskip-v4", ["--async-envs"]),
    ("ppo_atari_envpool", "Pong-v5", []),
]


def stepping_speed(name: str, env_id: str, flags: list[str], steps: int = 400) -> float:
    """Steps a second, summed over the script's games, under random actions."""
    script, args = script_and_args(name, ["--env-id", env_id, *flags])
    with contextlib.closing(script.make_envs(args)) as envs:
        envs.reset(seed=0)
        envs.action_space.seed(0)
        actions = [envs.action_space.sample() for _ in range(steps)]
        started = time.perf_counter()
        for action in actions:
            envs.step(action)
        return steps * envs.num_envs / (time.perf_counter() - started)


def training_speed(name: str, env_id: str, flags: list[str]) -> float:
    flags = [*flags, "--no-compile", "--num-threads", str(os.cpu_count())]
    with tempfile.TemporaryDirectory() as folder:
        return time_ours(Task(name, env_id, 1_024, 2_048, 1), flags, 1, Path(folder), Path(folder)).steps_per_second


def cells(speeds: list[float], baseline: list[float]) -> str:
    ratios = [speed / other for speed, other in zip(speeds, baseline, strict=True)]
    return f"{statistics.median(speeds):,.0f} | {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="the table gives the median and the range")
    rounds = range(max(parser.parse_args().rounds, 1))
    stepping = [[stepping_speed(*contender) for contender in CONTENDERS] for _ in rounds]
    training = [[training_speed(*contender) for contender in CONTENDERS] for _ in rounds]

    print("| Script | Games alone, steps/s | Ratio (range) | Training, steps/s | Ratio (range) |")
    print("|---|--:|--:|--:|--:|")
    for place, (name, _, flags) in enumerate(CONTENDERS):
        parts = [cells([row[place] for row in rows], [row[0] for row in rows]) for rows in (stepping, training)]
        print(f"| `{' '.join([name, *flags])}` | {' | '.join(parts)} |")


if __name__ == "__main__":
    main()

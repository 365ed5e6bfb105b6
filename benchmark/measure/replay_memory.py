"""Fill dqn_atari.py's replay buffer, checkpoint it and resume it, and print the memory and the time that this takes.

A stand-in for the emulator fills it in a minute or two. A million steps need 8 GB of memory and 15 GB in TMPDIR:

    python benchmark/measure/replay_memory.py
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from speed import HERE, launch

from cleanrl import dqn_atari

NUM_ENVS = 10


def peak_megabytes(folder: Path, flags: list[str]) -> float:
    command = [sys.executable, str(HERE.parents[1] / "cleanrl" / "dqn_atari.py"), "--run-dir", "run", "--resume"]
    return launch([*command, *flags], folder, folder)[1]


def measure(steps: int) -> tuple[float, float, float]:
    """The peak memory of a run that fills its buffer, that of its resumption, and the seconds of a checkpoint."""
    flags = ["--env-id", "envs:Snow-v0", "--num-envs", str(NUM_ENVS), "--end-e", "1", "--no-compile"]
    flags += ["--buffer-size", str(steps), "--learning-starts", str(steps - 20), "--eval-frequency", "0"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(HERE.parent / "envs.py", folder)
        filling = peak_megabytes(folder, [*flags, "--eval-episodes", "1", "--total-timesteps", str(steps)])
        # Between these two readings of the clock lie the last checkpoint, and one short episode.
        before = torch.load(folder / "run" / "checkpoint.pt", mmap=True)["wall_seconds"]
        after = json.loads((folder / "run" / "result.json").read_text())["wall_seconds"]
        return filling, peak_megabytes(folder, ["--total-timesteps", str(steps + 20)]), after - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1_000_000, help="the size of the buffer")
    steps = parser.parse_args().steps // NUM_ENVS * NUM_ENVS
    if steps < 2_000:
        parser.error("--steps must be at least 2000")
    *small, _ = measure(1_000)
    *full, seconds = measure(steps)
    for label, peak, base in zip(["Filling and writing", "Reading and writing"], full, small, strict=True):
        each = (peak - base) * 1024 / (steps - 1_000)
        print(f"{label}: {peak:,.0f} MiB at the peak, or {each:.2f} KiB a step beyond the first {base:,.0f} MiB")
    minutes = dqn_atari.Args.checkpoint_minutes
    print(f"A checkpoint takes {seconds:.1f} s, which is {seconds / (60 * minutes):.1%} at one in {minutes:g} minutes")


if __name__ == "__main__":
    main()

"""Measures the time and the peak memory of `cleanrl plot` on made-up runs with logs of a realistic size.

    python benchmark/measure/plot_speed.py
    python benchmark/measure/plot_speed.py --source cleanrl

The runs are 4 environments x 5 learning rates x 10 seeds. They are written to a temporary folder (about 1 GB) and
deleted afterwards, unless --keep names a folder for them. Linux and macOS only.
"""

import argparse
import itertools
import json
import os
import resource
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

STEPS = 1_000_000
BEST_RETURNS = {"Ant-v5": 4500, "HalfCheetah-v5": 9000, "Hopper-v5": 3200, "Walker2d-v5": 4000}
LEARNING_RATES = [3e-5, 1e-4, 3e-4, 1e-3, 3e-3]
LOSSES = ["qf1_values", "qf2_values", "qf1_loss", "qf2_loss", "qf_loss", "actor_loss", "alpha", "alpha_loss"]
SCRIPT = Path(__file__).parents[2] / "cleanrl" / "sac_continuous_action.py"
SOURCE = SCRIPT.read_bytes()

Row = tuple[int, dict[str, float]]  # a step, and what was logged at it


def made_up_log(flags: dict[str, Any], episode_length: int, log_every: int, rng: np.random.Generator) -> list[Row]:
    lengths = rng.integers(episode_length // 2 + 1, 3 * episode_length // 2 + 1, 2 * STEPS // episode_length)
    lengths = lengths[np.cumsum(lengths) <= STEPS]
    ends = np.cumsum(lengths)
    quality = rng.normal(1, 0.12) / (1 + 0.6 * np.log10(flags["policy_lr"] / 4e-4) ** 2)
    progress = 1 - np.exp(-((ends / STEPS * rng.uniform(2, 4) * quality) ** 1.5))
    returns = BEST_RETURNS[flags["env_id"]] * quality * progress * rng.normal(1, 0.2, len(ends))
    rows: list[Row] = [
        (step, {"charts/episodic_return": score, "charts/episodic_length": length})
        for step, score, length in zip(ends.tolist(), returns.tolist(), lengths.tolist(), strict=True)
    ]
    tags = [f"losses/{name}" for name in LOSSES] + ["charts/SPS"]
    for step in range(log_every, STEPS + 1, log_every):
        rows.append((step, dict(zip(tags, rng.random(len(tags)).tolist(), strict=True))))
    return sorted(rows, key=lambda row: row[0])


def write_ours(folder: Path, flags: dict[str, Any], rows: list[Row]) -> None:
    (folder / "args.json").write_text(json.dumps(flags))
    (folder / "meta.json").write_text(json.dumps({"format": 2, "script": SCRIPT.name}))
    (folder / "script.py").write_bytes(SOURCE)
    lines = [json.dumps({"global_step": step, "wall_seconds": step / 125, **values}) + "\n" for step, values in rows]
    (folder / "metrics.jsonl").write_text("".join(lines))
    (folder / "result.json").write_text(json.dumps({"global_step": STEPS}))


def write_sb3(folder: Path, flags: dict[str, Any], rows: list[Row]) -> None:
    lines = ["#" + json.dumps({"t_start": 0.0, "env_id": flags["env_id"]}), "r,l,t"]
    for step, values in rows:
        if "charts/episodic_return" in values:
            lines.append(f"{values['charts/episodic_return']:.6f},{values['charts/episodic_length']},{step / 125}")
    (folder / "monitor.csv").write_text("\n".join(lines) + "\n")


def cleanrl_events(flags: dict[str, Any], rows: list[Row]) -> Iterator[bytes]:
    table = "|param|value|\n|-|-|\n" + "\n".join(f"|{name}|{value}|" for name, value in flags.items())
    text = {"tag": "hyperparameters/text_summary", "tensor": {"string_val": [table.encode()]}}
    yield Event(summary={"value": [text]}).SerializeToString()
    event = Event()
    scalar = event.summary.value.add()
    for step, values in rows:
        event.step, event.wall_time = step, step / 125
        for tag, value in values.items():
            scalar.tag, scalar.simple_value = tag, value
            yield event.SerializeToString()


def write_cleanrl(folder: Path, flags: dict[str, Any], rows: list[Row]) -> None:
    """The data's checksums are left at zero: they would take most of an hour, and `cleanrl plot` does not read them."""
    sizes = [struct.pack("<Q", size) for size in range(1000)]
    headers = [size + struct.pack("<I", masked_crc32c(size)) for size in sizes]
    records = [headers[len(event)] + event + bytes(4) for event in cleanrl_events(flags, rows)]
    (folder / "events.out.tfevents.0").write_bytes(b"".join(records))


def main() -> None:
    writers = {"ours": write_ours, "sb3": write_sb3, "cleanrl": write_cleanrl}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", choices=writers, default="ours", help="whose format the runs have")
    parser.add_argument("--seeds", type=int, default=10, help="seeds of each of the 20 settings")
    parser.add_argument("--episode-length", type=int, default=200, help="the mean steps in an episode")
    parser.add_argument("--log-every", type=int, default=100, help="steps between rows of nine losses")
    parser.add_argument("--tag", default="charts/episodic_return", help="the tag to plot")
    parser.add_argument("--keep", type=Path, help="a new folder in which the runs and the figure stay")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root, rng = options.keep or Path(scratch), np.random.default_rng(0)
        settings = list(itertools.product(BEST_RETURNS, LEARNING_RATES, range(options.seeds)))
        for env_id, rate, seed in settings:
            flags = {"env_id": env_id, "exp_name": "sac", "total_timesteps": STEPS, "policy_lr": rate, "seed": seed}
            folder = root / f"lr={rate}" / env_id / f"seed-{seed}"
            folder.mkdir(parents=True)
            writers[options.source](folder, flags, made_up_log(flags, options.episode_length, options.log_every, rng))
        megabytes = sum(path.stat().st_size for path in root.rglob("*") if path.is_file()) / 1e6
        command = [sys.executable, "-m", "cleanrl.tools", "plot", str(root), "--tag", options.tag]
        started, earlier = time.perf_counter(), os.times()
        subprocess.run([*command, "--output", str(root / "curves.png")], check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - started
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = usage.ru_utime + usage.ru_stime - earlier.children_user - earlier.children_system
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    print(
        f"{len(settings)} runs, {megabytes:,.0f} MB of logs: {seconds:.1f} s "
        f"({cpu_seconds:.1f} s of CPU), {peak:.0f} MB of memory at the peak"
    )


if __name__ == "__main__":
    main()

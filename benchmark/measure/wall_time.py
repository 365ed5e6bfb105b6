"""Train PPO beside Stable-Baselines3's, with equal hyperparameters and steps, and keep the returns against wall time.

    python benchmark/measure/wall_time.py [--workers N]

Each run has one thread and no periodic evaluation. The compile cache starts empty, so our first seed on each task pays
for compiling. Run it while nothing else does; tabulate_results.py then draws the figure.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from keep_results import RESULTS, keep

HERE = Path(__file__).resolve().parent
TASKS = {"CartPole-v1": ("ppo", 300_000), "Hopper-v5": ("ppo_continuous_action", 200_000)}
SEEDS = [1, 2, 3]


def train(contender: str, env_id: str, seed: int, scratch: Path) -> Path:
    script, steps = TASKS[env_id]
    folder = scratch / f"{contender}-{env_id}-{seed}"
    program = [HERE / "train_peer.py", script] if contender == "sb3" else [HERE.parents[1] / "cleanrl" / f"{script}.py"]
    flags = ["--env-id", env_id, "--total-timesteps", steps, "--eval-frequency", 0, "--seed", seed, "--run-dir", folder]
    variables = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "TORCHINDUCTOR_CACHE_DIR": str(scratch / "cache")}
    variables["TMPDIR"] = str(scratch)  # torch keeps its precompiled headers here
    subprocess.run([sys.executable, *map(str, program + flags)], env=os.environ | variables, check=True)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=1, help="runs at a time; each needs a core of its own")
    options = parser.parse_args()
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.workers) as pool:
        # The contenders take turns, so that a machine whose speed drifts affects both.
        runs = {
            (contender, env_id, seed): pool.submit(train, contender, env_id, seed, Path(scratch))
            for seed in SEEDS
            for env_id in reversed(TASKS)
            for contender in ["sb3", "ours"]
        }
        for env_id in TASKS:
            for contender in ["sb3", "ours"]:
                folders = [runs[contender, env_id, seed].result() for seed in SEEDS]
                keep(RESULTS / "wall_time" / f"{env_id}-{contender}.json", folders, with_seconds=True)


if __name__ == "__main__":
    main()

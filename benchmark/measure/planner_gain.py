"""Evaluate finished runs of TD-MPC2 twice on the same seeds: with the planner, and with the policy alone.

python benchmark/measure/planner_gain.py RUN [RUN ...]
"""

import argparse
import statistics

import torch

from cleanrl.tools.agents import load_run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--episodes", type=int, default=10)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for folder in options.runs:
        run = load_run(folder)
        planner = statistics.fmean(run.evaluate(options.episodes))
        run.agent.args.plan_iterations = 0
        policy = statistics.fmean(run.evaluate(options.episodes))
        print(f"{folder}, seed {run.args.seed}: planner {planner:.0f}, policy {policy:.0f}", flush=True)


if __name__ == "__main__":
    main()

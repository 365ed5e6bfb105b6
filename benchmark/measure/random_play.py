"""Score random actions on a script's own evaluation environment: the floor that a trained agent has to clear.

python benchmark/measure/random_play.py SCRIPT [THE SCRIPT'S FLAGS]
"""

import contextlib
import statistics
import sys
from typing import Any

import torch
from script_flags import script_and_args


class RandomAgent(torch.nn.Module):
    def __init__(self, actions: Any, seed: int) -> None:
        super().__init__()
        self.actions = actions
        self.actions.seed(seed)

    def act(self, _obs: Any, state: Any = None) -> tuple[Any, Any]:
        return self.actions.sample(), state


def random_returns(name: str, flags: list[str]) -> list[float]:
    script, args = script_and_args(name, flags)
    with contextlib.closing(script.make_envs(args, evaluation=True)) as envs:
        agent = RandomAgent(envs.action_space, args.seed)
    return script.evaluate(agent, args, args.eval_episodes)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    returns = random_returns(sys.argv[1], sys.argv[2:])
    print(f"{statistics.fmean(returns):.2f} +/- {statistics.pstdev(returns):.2f} in {len(returns)} episodes")

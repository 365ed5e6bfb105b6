"""One rank of ppo_atari_multigpu.py, watched. It takes the script's flags, and leaves what it saw in notes-RANK.pt."""

import collections
import copy
import os
import sys
from pathlib import Path

import torch

from cleanrl import ppo_atari_multigpu as script


def after(owner, name, take_note):
    """Call `take_note` with the result and the arguments of each call."""
    original = getattr(owner, name)

    def watched(*arguments, **options):
        result = original(*arguments, **options)
        take_note(result, *arguments, **options)
        return result

    setattr(owner, name, watched)


def watch(notes, pieces):
    seeds = []

    def note_start(_obs, _team, _envs, **named):
        pieces.update(named)
        notes["first_weights"] = copy.deepcopy(named["agent"].state_dict())

    def note_gradient(report, _agent, optimizer, batch, clip, _args):
        step = {"batch": list(batch), "clip": clip, "learning_rate": optimizer.learning_rate.item()}
        notes["updates"].append(step | {"norm": report["gradient"].norm().item()})

    def note_rollout(_result, team):
        notes["global_steps"].append(team.run.global_step)
        notes["generators"].append(team.run.rng.bit_generator.state["state"]["state"])
        notes["env_seeds"] = list(seeds)  # before the final evaluation adds those that all runs share

    after(script.Team, "start", note_start)
    after(script, "local_gradient", note_gradient)
    after(script.Team, "log_episodes", note_rollout)
    after(script.Team, "count_step", lambda _, team, info: notes["episodes"].extend(script.finished_episodes(info)))
    after(script, "ppo_metrics", lambda metrics, *_: notes["own_kl"].append(metrics["losses/approx_kl"].item()))
    after(script, "replacing", lambda _, path: notes["written"].append(path.name))
    after(script.TidySteps, "reset", lambda _, env, seed, options: seeds.append(seed))


def break_the_compiler():
    def fail(*_inputs):
        raise torch._dynamo.exc.TorchDynamoException("the compiler is broken")

    torch.compile = lambda *_, **__: fail
    script.COMPILE_FROM_STEPS = 1


def main(flags):
    notes, pieces = collections.defaultdict(list), {}
    watch(notes, pieces)
    if "BROKEN_COMPILER" in os.environ:
        break_the_compiler()
    try:
        sys.exit(script.main(flags))
    finally:
        notes["torch_draw"] = torch.rand(1).item()
        notes |= {name: piece.state_dict() for name, piece in pieces.items()}
        torch.save(dict(notes), f"notes-{os.environ['RANK']}.pt")


def main_as_rank(flags, variables):
    """What torchrun would start, in a process that has already imported torch."""
    os.environ.update(variables)
    with Path(f"output-{variables['RANK']}.txt").open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    main(flags)


if __name__ == "__main__":
    main(sys.argv[1:])

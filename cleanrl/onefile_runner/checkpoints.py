"""checkpoint.pt: all that a resume needs."""

import io
import time
from typing import Any

import numpy as np
import torch

from .console import say
from .errors import BadInput, require
from .files import load_tensors, save_tensors
from .generators import random_state, set_random_state
from .recording import play_back, recordings_of


class Checkpoints:
    """Saves and restores a run, the `pieces` that its script named, and the runner's own `parts`."""

    def __init__(self, run: Any, pieces: dict[str, Any], parts: dict[str, Any]) -> None:
        self.run, self.pieces, self.parts, self.path = run, pieces, parts, run.folder / "checkpoint.pt"
        self.step, self.saved_at = 0, time.monotonic()
        for name, piece in pieces.items():
            require_plain_state(name, piece)

    def save(self, log_sizes: dict[str, int]) -> None:
        run = self.run
        checkpoint = {
            "id": run.id,
            "global_step": run.global_step,
            "total_timesteps": run.args.total_timesteps,
            "wall_seconds": time.monotonic() - run.started,
            "pieces": {name: piece.state_dict() for name, piece in self.pieces.items()},
            "runner": {name: part.state_dict() for name, part in self.parts.items()},
            "recordings": recordings_of(run.envs),
            "random_state": random_state(),
            "rng": run.rng.bit_generator.state,
            "log_sizes": log_sizes,
        }
        save_tensors(self.path, checkpoint)
        self.step, self.saved_at = run.global_step, time.monotonic()

    def restore(self) -> tuple[Any, dict[str, int]]:
        """Returns the observations to go on from, and the sizes that the logs had."""
        run, path = self.run, self.path
        mend = f"restore it from a backup, or start a new run with --init-from {run.folder}"
        checkpoint = load_tensors(path, f"--resume: {path} is missing or damaged; {mend}")
        is_ours = isinstance(checkpoint, dict) and checkpoint.get("id") == run.id
        require(is_ours, f"--resume: {path} belongs to another run; {mend}")
        try:
            for name, piece in self.pieces.items():
                piece.load_state_dict(checkpoint["pieces"][name])
        except (KeyError, RuntimeError, ValueError):
            raise BadInput(f"--resume: {path} does not fit this {name}; resume with the run's own script.py") from None
        for name, part in self.parts.items():
            part.load_state_dict(checkpoint["runner"][name])
        self.step = run.global_step = checkpoint["global_step"]
        if run.args.total_timesteps != checkpoint["total_timesteps"]:
            follow_new_total(self.pieces)
        obs, run.replayed = play_back(run.envs, checkpoint["recordings"], [run.args.seed, run.global_step])
        set_random_state(checkpoint["random_state"])
        run.rng.bit_generator.state = checkpoint["rng"]
        run.started, self.saved_at = time.monotonic() - checkpoint["wall_seconds"], time.monotonic()
        say(f"Resuming from step {run.global_step:,}.")
        if not np.all(run.replayed):
            say("The environment could not be replayed, so episodes restart: the learner is whole, but not bit-exact.")
        return obs, checkpoint["log_sizes"]


def require_plain_state(name: str, piece: Any) -> None:
    """Find out now, and not at a resume, if a checkpoint could not be read back."""
    has_methods = hasattr(piece, "state_dict") and hasattr(piece, "load_state_dict")
    require(has_methods, f"run.start: {name} needs the methods state_dict and load_state_dict")
    torch.save(piece.state_dict(), trial := io.BytesIO())
    trial.seek(0)
    unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(trial)
    require(not unsafe, f"run.start: the state_dict of {name} may hold tensors and plain values, not {unsafe}")


def follow_new_total(pieces: dict[str, Any]) -> None:
    """Ask each learning-rate function again, since the stored rate was for a smaller --total-timesteps."""
    for schedule in pieces.values():
        if isinstance(schedule, torch.optim.lr_scheduler.LambdaLR):
            groups = zip(schedule.optimizer.param_groups, schedule.base_lrs, schedule.lr_lambdas, strict=True)
            for group, base_rate, factor in groups:
                group["lr"] = base_rate * factor(schedule.last_epoch)
            schedule._last_lr = [group["lr"] for group in schedule.optimizer.param_groups]

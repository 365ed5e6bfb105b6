"""All that makes a run faster than its script as it stands. None of it changes more than rounding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from . import fast_envs, fast_optimizers
from .acting import FastActing
from .bfloat16 import in_bfloat16, keep_outputs_in_float32
from .compiling import Backward, Compiled
from .memory import reuse_freed_memory


class Speed:
    def __init__(self, args: Any, is_accelerated: bool, on_failure_to_compile: Callable[[Any], None]) -> None:
        self.args, self.is_accelerated, self.on_failure_to_compile = args, is_accelerated, on_failure_to_compile
        self.run: Any = None
        self.actors: list[FastActing] = []
        self.were_dropped: list[bool] = []  # in the run that is resumed

    def compile(self, device: torch.device, function: Backward) -> Backward:
        if self.args.bf16:
            function = in_bfloat16(function, device)
        if self.args.compile:
            function = Compiled(function, self.args, device, self.on_failure_to_compile)

        def backward(*inputs: Any, **options: Any) -> Any:
            for actor in self.actors:
                actor.note_update()
            return function(*inputs, **options)

        return backward

    def accelerate(self, acting: Callable, plain: Callable) -> Callable:
        if not self.is_accelerated:
            return plain
        self.actors.append(FastActing(acting, plain))
        self.connect_actors()
        return self.actors[-1]

    def start(self, run: Any, pieces: dict[str, Any]) -> None:
        self.run = run
        self.connect_actors()
        reuse_freed_memory()  # only now, since the memory that a checkpoint was read into must go back
        for piece in pieces.values():
            if self.args.bf16 and isinstance(piece, nn.Module):
                keep_outputs_in_float32(piece)
            if self.is_accelerated:
                fast_optimizers.speed_up(piece)
        if self.is_accelerated:
            fast_envs.speed_up(run.envs)

    def connect_actors(self) -> None:
        """A script may ask for them before the run starts, or after."""
        for index, actor in enumerate(self.actors):
            actor.run = self.run if self.run and self.run.device.type == "cpu" else None
            actor.is_dropped |= self.were_dropped[index : index + 1] == [True]

    def state_dict(self) -> dict[str, Any]:
        return {"dropped": [actor.is_dropped for actor in self.actors]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.were_dropped = state["dropped"]

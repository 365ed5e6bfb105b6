"""Gives a script's backward pass to torch.compile, for as long as all that it does is on the allow-list."""

import functools
import inspect
import logging
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._pytree import tree_map_only

from ..base.console import say
from ..base.extra_flags import extra_flag
from ..base.machine import compiler_name, has_compiler
from ..base.signals import signals_held
from ..errors import flag, require
from ..jit.allowed import is_in_a_package
from ..jit.arguments import Arguments
from ..jit.haste import MOST_KEPT, Haste
from ..jit.refusal import MACHINES_FAULT, Refusal
from ..jit.rehearsal import Rehearsal
from ..jit.substitute import EAGER, TORCH_COMPILE
from ..jit.updates import CALLS_BETWEEN_CHECKS, Circumstances, UpdateSubstitute
from ..jit.watching import Entry, Watch

CALLS_THAT_REPAY_A_REHEARSAL = 15
MOST_HASTY_REHEARSALS = 12
MOST_SHAPES = 4  # each takes half a minute to compile

Backward = Callable[..., dict[str, Tensor]]


def choose_to_compile(args: Any, from_steps: int | None) -> bool:
    if from_steps is None:  # the script has no update to compile; --compile still speeds up an edited copy's acting
        for name in ["bf16", "cuda_graphs"]:
            require(not extra_flag(args, name), f"{flag(name)} would have no effect in this script; leave it out")
        return bool(args.compile)
    is_wanted = args.total_timesteps >= from_steps and args.device != "mps" if args.compile is None else args.compile
    if is_wanted and not has_compiler():
        require(not args.compile, f"--compile needs a C++ compiler; install {compiler_name()}, or pass --no-compile")
        say(f"No C++ compiler ({compiler_name()}) was found, so the update runs eagerly, which is slower.")
        return False
    return is_wanted


@functools.cache
def prepare_torch() -> None:
    from torch._inductor.decomposition import register_decomposition

    torch._dynamo.config.trace_autograd_ops = True  # gradients join the graph
    # On a GPU the compiler advises TF32, which would round the losses otherwise than an eager run does.
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")
    warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")  # a note for torch's developers

    # `clip_grad_norm_` uses this. As it stands it would leave the compiled code for Python, at every update.
    @register_decomposition([torch.ops.aten._foreach_norm.Scalar])
    def norms(tensors: list[Tensor], ord: float = 2, dtype: Any = None) -> list[Tensor]:
        return [torch.linalg.vector_norm(tensor, ord, dtype=dtype) for tensor in tensors]

    # And this. On a GPU, torch 2.11 may compute the factor in the kernel that reads it, and so clip wrongly.
    @register_decomposition([torch.ops.aten._foreach_mul.Tensor])
    def products(tensors: list[Tensor], factor: Tensor) -> list[Tensor]:
        return [tensor * factor for tensor in tensors]


class Approval(NamedTuple):
    """A rehearsal has found nothing in such calls that torch.compile might leave out."""

    circumstances: Circumstances
    watch: Watch

    def covers(self, arguments: Arguments) -> bool:
        return self.circumstances.hold(arguments) and not self.watch.has_seen_a_change()


class Compiled(UpdateSubstitute):
    """`function` as one graph. torch.compile drops hooks, so it is held to the same allow-list and watch as C is.

    `is_stopping` tells whether a signal has come, which may have killed the compiler.
    """

    def __init__(self, function: Backward, args: Any, device: torch.device, is_stopping: Callable[[], bool]) -> None:
        haste = Haste(CALLS_THAT_REPAY_A_REHEARSAL, MOST_HASTY_REHEARSALS)
        super().__init__(function, TORCH_COMPILE, device, haste, MOST_SHAPES)
        self.args = args
        self.flags = dict(vars(args))  # as they were given, whatever the script does to them later
        self.is_stopping = is_stopping
        self.has_cuda_graphs = device.type == "cuda" and extra_flag(args, "cuda_graphs")
        self.approvals: list[Approval] = []  # the latest first

    @functools.cached_property
    def graph(self) -> Backward:
        """Made at the first call, since even importing the compiler takes seconds."""
        prepare_torch()
        if self.device.type != "cuda":  # or it warns that a CPU run has no CUDA
            logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
        options: Any = {"cpp_wrapper": self.device.type == "cpu", "triton.cudagraphs": self.has_cuda_graphs}
        options |= {"compile_threads": 1, "deterministic": self.args.torch_deterministic}
        options |= {"cpp.use_decompose_tanh": True}  # a faster tanh
        options |= {"fallback_random": True}  # dropout and noise draw the numbers that they would draw eagerly
        if code := getattr(inspect.unwrap(self.function), "__code__", None):
            torch._dynamo.reset_code(code)  # or earlier runs in this process would use up its few recompilations
        # After a break in the graph, `backward` would silently leave no gradients. Hence all or nothing.
        return torch.compile(self.function, fullgraph=True, dynamic=False, options=options)

    def __call__(self, *inputs: Any, **options: Any) -> dict[str, Tensor]:
        if self.mode == EAGER:
            return self.function(*inputs, **options)
        arguments = self.sort_arguments(inputs, options)
        approval = next((approval for approval in self.approvals if approval.covers(arguments)), None)
        try:
            if approval and self.haste.calls % CALLS_BETWEEN_CHECKS:
                return self.run_graph(arguments, approval.circumstances)

            rehearsal, result = self.rehearse(arguments)
            if rehearsal.refusal:
                self.fall_back(rehearsal.refusal)
                return result
            rehearsal.undo()  # the graph's result counts, so a run does not depend on when it is rehearsed
            return self.run_graph(arguments, approval.circumstances) if approval else self.approve(rehearsal, arguments)
        except Refusal as refusal:
            self.fall_back(refusal)
        return self.function(*inputs, **options)

    def approve(self, rehearsal: Rehearsal, arguments: Arguments) -> dict[str, Tensor]:
        """Run the graph for the first time in these circumstances, which may compile it."""
        if place := rehearsal.validation_place:
            problem = "makes a distribution that checks its arguments, which torch.compile would leave out"
            raise Refusal(problem, "pass `validate_args=False`", place)
        if varying := [entry for entry in self.find_varying_numbers(rehearsal) if not self.is_given_flag(entry)]:
            problem = f"uses `{varying[0].name}`, and each new value of that would have to be compiled"
            raise Refusal(problem, "pass it in as a tensor, made with `run.tensor`", varying[0].place)
        change = self.approvals[0].watch.change() if self.approvals else None
        self.require_that_tracing_pays(rehearsal.trace, change)

        circumstances = Circumstances(arguments, rehearsal)
        validates = Distribution._validate_args
        try:
            with signals_held():
                result = self.run_graph(arguments, circumstances)
        finally:
            Distribution.set_default_validate_args(validates)  # torch.compile turns that off for the whole process
        watch = rehearsal.watch.as_of_now()  # torch.compile leaves notes of its own on weights and modules
        self.approvals = [Approval(circumstances, watch), *self.approvals][:MOST_KEPT]
        return result

    def is_given_flag(self, entry: Entry) -> bool:
        """A resume may change one, such as --total-timesteps. That costs nothing, since each start compiles anyway."""
        return entry.holder is vars(self.args) and self.flags.get(entry.key) == entry.value

    def run_graph(self, arguments: Arguments, circumstances: Circumstances) -> dict[str, Tensor]:
        if self.has_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        try:
            result = self.graph(*arguments.inputs, **arguments.options)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            if self.is_stopping():
                raise
            raise refusal_of(error) from None
        if self.has_cuda_graphs:  # the next replay of any graph overwrites all that this one has made
            copy_new_gradients(circumstances)
            return tree_map_only(Tensor, Tensor.clone, result)
        return result


def copy_new_gradients(circumstances: Circumstances) -> None:
    pairs = zip(circumstances.watched_weights, circumstances.lack_gradients, strict=True)
    gradients = {weight: weight.grad for weight, lacked_one in pairs if lacked_one and weight.grad is not None}
    if gradients:
        copies = torch._foreach_mul(list(gradients.values()), 1)  # in one kernel
        for weight, copy in zip(gradients, copies, strict=True):
            weight.grad = copy


def refusal_of(error: Exception) -> Refusal:
    """A failure of torch.compile, in the runner's words."""
    if isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        return Refusal("keeps changing, and would have to be compiled each time", "pass what changes as a tensor")
    stack: list[traceback.FrameSummary] = getattr(error, "real_stack", None) or []
    own_frames = [frame for frame in stack if not is_in_a_package(frame.filename)]
    if isinstance(error, torch._dynamo.exc.BackendCompilerFailed) or not own_frames:
        return Refusal(MACHINES_FAULT, f"check that {compiler_name()} works, or update torch")
    place = f"{Path(own_frames[-1].filename).name}:{own_frames[-1].lineno}"
    return Refusal("does something that torch.compile cannot take", "write that line in another way", place)

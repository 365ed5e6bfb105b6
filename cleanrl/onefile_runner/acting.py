"""Acting in NumPy. On a few observations torch spends its time on overhead, so a trace of the script's code stands in.

An edit must never be left out. So each call first looks whether the agent's modules and the memory of its weights are
as they were traced, and every so often the script's own code runs again beside the stand-in. What cannot be followed
is dropped, and from then on the script's code runs alone.
"""

import contextlib
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .console import say
from .tracing import Program, Trace

FIRST_CHECKS = 3  # a number that changes with each call shows in these
CALLS_BETWEEN_CHECKS = 512
CALLS_THAT_REPAY_A_CHECK = 100  # after this many, an update brings on a check: edits tend to act between rollouts
CALLS_THAT_REPAY_A_TRACE = 30  # an agent that changes more often than this is faster as it stands


class Watch:
    """Notices a module's attribute being set, and a weight moving to other memory, as with `p.data = ...`."""

    def __init__(self, modules: Iterable[nn.Module], weights: Iterable[Tensor]) -> None:
        self.tables: list[dict] = []
        for module in modules:
            self.tables += [vars(module), *filter(None, [module._modules, module._parameters, module._buffers])]
        self.copies, self.weights = [table.copy() for table in self.tables], list(weights)
        self.addresses = [*map(Tensor.data_ptr, self.weights)]

    def has_seen_a_change(self) -> bool:
        try:
            return self.tables != self.copies or [*map(Tensor.data_ptr, self.weights)] != self.addresses
        except (RuntimeError, ValueError):  # a tensor or an array has been replaced, and `!=` went into it
            return True


class FastActing:
    """`plain`, which is `acting` on arrays, made faster. `run` is set when the run starts."""

    def __init__(self, acting: Callable[..., Tensor], plain: Callable[..., np.ndarray]) -> None:
        self.acting, self.plain = acting, plain
        self.run: Any = None
        self.is_dropped = False
        self.checks = self.calls_since_check = self.calls_since_trace = 0
        self.is_check_due = True
        self.layout: list[Any] = []  # of the inputs that were traced
        self.trace: Trace
        self.program: Program
        self.watch = Watch([], [])

    def __call__(self, *arrays: Any) -> np.ndarray:
        if self.is_dropped or self.run is None:
            return self.plain(*arrays)
        self.calls_since_trace += 1
        has_changed = self.watch.has_seen_a_change() or [*map(np.shape, arrays)] != self.layout
        if has_changed and self.checks and self.calls_since_trace < CALLS_THAT_REPAY_A_TRACE:
            self.is_dropped = True
            return self.plain(*arrays)
        if has_changed or self.is_check_due or self.calls_since_check >= CALLS_BETWEEN_CHECKS:
            return self.checked(arrays, has_changed)
        self.calls_since_check += 1
        return self.program(arrays)

    def note_update(self) -> None:
        self.is_check_due |= self.calls_since_check >= CALLS_THAT_REPAY_A_CHECK

    def checked(self, arrays: Sequence[Any], has_changed: bool) -> np.ndarray:
        """Run the script's code, and then the stand-in from the same state. The stand-in's result counts if they agree.

        So a run does not depend on when it is checked, and a resume is exact.
        """
        modules = list(self.run.agent.modules())
        is_new = self.checks < FIRST_CHECKS
        generators, torch_state = is_new and other_generators(self.run), torch.get_rng_state()
        unchanged = Watch(modules, []) if is_new else None
        inputs = [self.run.tensor(array) for array in arrays]
        with torch.no_grad(), Trace(inputs) as trace:
            output = self.acting(*inputs)
        expected = output.numpy(force=True).copy()
        self.checks, self.calls_since_check = self.checks + 1, 0
        self.is_check_due = self.checks < FIRST_CHECKS

        has_hooks = any(module._forward_hooks or module._forward_pre_hooks for module in modules)
        has_side_effects = unchanged and (unchanged.has_seen_a_change() or other_generators(self.run) != generators)
        if has_hooks or has_side_effects or not trace.can_repeat():
            self.is_dropped = True
            return expected
        slot = trace.read(output)
        if has_changed:
            self.trace, self.program, self.layout = trace, Program(trace, slot), [*map(np.shape, arrays)]
            self.watch, self.calls_since_trace = Watch(modules, trace.outsiders.values()), 0
        actual = self.repeat(trace, arrays, torch_state, expected) if trace.is_like(self.trace) else None
        if actual is None:
            self.is_dropped = True
            if not is_new and np.isfinite(expected).all():
                say("The policy has changed in a way that the runner cannot follow, so from now on it acts in torch.")
        return expected if actual is None else actual

    def repeat(self, trace: Trace, arrays: Sequence[Any], torch_state: Tensor, expected: np.ndarray) -> Any:
        """The stand-in's result, or None if that is wrong. Then the state is again as the script's code left it."""
        state_after, pairs = torch.get_rng_state(), trace.undo()
        torch.set_rng_state(torch_state)
        # The error is that of an argument that an operation's NumPy version lacks.
        with contextlib.suppress(TypeError, ValueError, IndexError, NotImplementedError):
            actual = self.program(arrays)
            has_same_effects = all(is_close(tensor.numpy(), after.numpy()) for tensor, after in pairs)
            if is_close(actual, expected) and has_same_effects and torch.get_rng_state().equal(state_after):
                return actual
        for tensor, after in pairs:
            tensor.copy_(after)
        torch.set_rng_state(state_after)
        return None


def is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape or expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    return bool(np.abs(actual - expected).max() <= 1e-3 * (1 + np.abs(expected).max()))


def other_generators(run: Any) -> list[Any]:
    """The state of the generators that a trace does not see."""
    numpy_state: Any = np.random.get_state()
    return [random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], run.rng.bit_generator.state]

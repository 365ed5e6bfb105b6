"""Calls the kernel of torch's fused Adam and AdamW directly. For a small network, the Python around it takes longer.

The kernel, its arguments and the state are the optimizer's own, so the result is the same bit for bit.
"""

import functools
from types import MethodType
from typing import Any

import torch
from torch.optim import optimizer as optimizer_module


def speed_up(optimizer: Any) -> None:
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or "zero_grad" in vars(optimizer):
        return
    own_step = optimizer.step  # a scheduler wraps it, to see that it is called; any other wrapper may be an edit
    if "step" in vars(optimizer) and not hasattr(own_step, "_wrapped_by_lr_sched"):
        return

    @functools.wraps(own_step)
    def step(_optimizer: Any, *arguments: Any, **options: Any) -> Any:
        if arguments or options or torch.compiler.is_compiling() or not step_directly(optimizer):
            return own_step(*arguments, **options)
        return None

    # As methods, which is what a scheduler that is made later expects to wrap.
    optimizer.step, optimizer.zero_grad = MethodType(step, optimizer), MethodType(zero_grad, optimizer)


def zero_grad(optimizer: Any, set_to_none: bool = True) -> None:
    if not set_to_none:
        type(optimizer).zero_grad(optimizer, set_to_none)
        return
    for group in optimizer.param_groups:
        for weight in group["params"]:
            weight.grad = None


def step_directly(optimizer: Any) -> bool:
    """Take a step and return True, or return False if there is anything unusual about it, such as a hook."""
    hooks = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    hooks += [optimizer_module._global_optimizer_pre_hooks, optimizer_module._global_optimizer_post_hooks]
    if any(hooks) or hasattr(optimizer, "found_inf"):  # which a GradScaler sets
        return False
    groups = []
    for group in optimizer.param_groups:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        states = [optimizer.state.get(weight) for weight in weights]
        is_plain = group["fused"] and not group["amsgrad"] and all(states)  # the first step makes the states
        if not is_plain or not all(weight.is_cpu and weight.dtype is torch.float32 for weight in weights):
            return False
        if weights:
            groups.append((group, weights, states))

    optimizer._opt_called = True  # for a scheduler
    with torch.no_grad():
        for group, weights, states in groups:
            counts = [state["step"] for state in states]
            torch._foreach_add_(counts, ones(len(counts)))
            (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
                weights,
                [weight.grad for weight in weights],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                counts,
                lr=float(group["lr"]),
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=group["maximize"],
            )
    return True


@functools.cache
def ones(count: int) -> list[torch.Tensor]:
    """Adding the number 1 would make a tensor of it each time."""
    return [torch.ones(())] * count

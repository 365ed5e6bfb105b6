"""How the tests give a script and Stable-Baselines3 the same weights and the same data."""

import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from cleanrl import dqn


def pair_up(ours, theirs):
    """Give our weights their values. Returns a check that the two are equal again, and have moved."""
    pairs = list(zip(ours, theirs, strict=True))
    for our_weight, their_weight in pairs:
        our_weight.data.copy_(their_weight.data.view_as(our_weight))
    start = [weight.detach().clone() for weight, _ in pairs]

    def check():
        for (our_weight, their_weight), before in zip(pairs, start, strict=True):
            # By norm, since rounding can tip a single ReLU over, and Adam magnifies that for its weights.
            assert (our_weight - their_weight.view_as(our_weight)).norm() < 0.01 * (our_weight - before).norm()

    return check


def weights(*modules):
    return [weight for module in modules for weight in module.parameters()]


def descend(optimizer, loss, max_grad_norm=None):
    """One step of an optimizer, as a script's loop takes it."""
    own_weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    optimizer.zero_grad()
    loss.backward(inputs=own_weights)
    if max_grad_norm is not None:
        torch.nn.utils.clip_grad_norm_(own_weights, max_grad_norm)
    optimizer.step()


def pair_up_gaussian_heads(agent, actor, noise, monkeypatch):
    """Make their actor end as ours does, and always draw `noise`."""
    # Theirs has a head each for the mean and the log standard deviation, and does not squash the second.
    heads = zip(actor.mu.parameters(), actor.log_std.parameters(), strict=True)
    pair_up(agent.actor[-1].parameters(), [torch.cat(pair) for pair in heads])
    actor.log_std.register_forward_hook(lambda module, inputs, spread: -1.5 + 3.5 * spread.tanh())
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda normal: normal.loc + normal.scale * noise)


def serve(model, actions, obs_size):
    """Make the model's buffer always return one random batch, which is returned in our form."""
    obs, next_obs = torch.randn(2, len(actions), obs_size)
    rewards, terminated = torch.rand(len(actions)) / 4, torch.rand(len(actions)) < 0.3
    columns = obs, actions.reshape(len(actions), -1), next_obs, terminated[:, None].float(), rewards[:, None]
    model.replay_buffer.sample = lambda *_, **__: ReplayBufferSamples(*columns)
    model.set_logger(Logger(None, []))
    return dqn.Transitions(obs, actions, rewards, next_obs, terminated)

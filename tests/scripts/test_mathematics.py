"""The mathematics on worked numbers, and as properties. test_sync.py shows that every copy of it is the same."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, tensor
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution
from torch.testing import assert_close

from cleanrl import dqn, ppo
from cleanrl import ppo_continuous_action as continuous_ppo
from cleanrl import sac_continuous_action as sac
from worked_numbers import column, seeded

pytestmark = pytest.mark.usefixtures("seed_torch")


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [
        # With no ending the deltas are 1, 1.5 and 2, and each sum passes a quarter of itself back.
        (False, False, [1.5, 2, 2]),
        (False, True, [1.375, 1.5, 2]),
        (True, False, [1, 0, 2]),
        (True, True, [1, 0, 2]),
    ],
)
def test_gae_with_an_ending_at_the_second_step(terminated, truncated, expected):
    rewards, values, next_values = column(1.0, 2, 3), column(1.0, 2, 3), column(2.0, 3, 4)
    endings = column(False, terminated, False), column(False, truncated, False)
    assert_close(ppo.gae(rewards, values, next_values, *endings, 0.5, 0.5), column(*expected).float())


@seeded
@given(
    st.lists(st.tuples(st.floats(-5, 5), st.floats(-5, 5), st.booleans()), min_size=1, max_size=12),
    st.floats(0, 1),
)
def test_gae_spans_one_step_errors_to_whole_returns(steps, gamma):
    rewards, values, ended = [column(*entries) for entries in zip(*steps, strict=True)]
    next_values = torch.cat([values[1:], column(0.0)])
    never = torch.zeros_like(ended)
    returns = [0.0]
    for reward, _, is_last in reversed(steps):
        returns.append(reward + (0 if is_last else gamma * returns[-1]))
    whole = ppo.gae(rewards, values, next_values, ended, never, gamma, 1)
    assert_close(whole + values, column(*returns[:0:-1]), atol=1e-4, rtol=0)
    one_step = ppo.gae(rewards, values, next_values, ended, never, gamma, 0)
    assert_close(one_step + values, dqn.td_target(rewards, next_values, ended, gamma))


def test_the_clipped_objective_gives_no_gradient_past_the_clip():
    ratio = tensor([1.5, 0.5, 1.5, 0.5, 1.1], requires_grad=True)
    loss = ppo.clipped_policy_loss(ratio, tensor([1.0, 1, -1, -1, 2]), tensor(0.2))
    assert loss.item() == pytest.approx(-(1.2 + 0.5 - 1.5 - 0.8 + 2.2) / 5)
    assert_close(torch.autograd.grad(loss, ratio)[0], tensor([0, -1, 1, 0, -2]) / 5)


def test_the_critic_loss_takes_the_larger_of_the_plain_and_clipped_errors():
    values, old_values, returns = tensor([1.0, -1, 0.1], requires_grad=True), torch.zeros(3), torch.full([3], 2.0)
    assert ppo.critic_loss(values, old_values, returns, None).item() == pytest.approx((1 + 9 + 1.9**2) / 6)
    loss = ppo.critic_loss(values, old_values, returns, tensor(0.2))
    assert loss.item() == pytest.approx((1.8**2 + 9 + 1.9**2) / 6)
    assert_close(torch.autograd.grad(loss, values)[0], tensor([0, -3, -1.9]) / 3)


def test_ppo_metrics():
    report = {"losses": tensor([1.0, 2, 3]), "log_ratio": tensor([2.0, 1]).log()}
    batch = ppo.Batch(None, None, None, values=tensor([0.0, 2]), advantages=None, returns=tensor([0.0, 4]))
    metrics = {tag: value.item() for tag, value in ppo.ppo_metrics([report], batch, tensor(0.2)).items()}
    expected = {"policy_loss": 1, "value_loss": 2, "entropy": 3, "clipfrac": 0.5, "explained_variance": 0.75}
    expected |= {"old_approx_kl": -math.log(2) / 2, "approx_kl": (1 - math.log(2)) / 2}
    assert metrics == pytest.approx({f"losses/{name}": value for name, value in expected.items()})


def test_log_probabilities_and_entropies_are_those_of_torch_distributions():
    args = ppo.Args()
    agent, obs, actions = ppo.Agent(args, ppo.make_envs(args)), torch.randn(9, 4), torch.randint(2, [9])
    nn.init.normal_(agent.actor[-1].weight)
    expected = Categorical(logits=agent.actor(obs))
    assert_close(agent.log_prob_and_entropy(obs, actions), (expected.log_prob(actions), expected.entropy()))

    args = continuous_ppo.Args(env_id="Hopper-v5")
    agent, obs, actions = (
        continuous_ppo.Agent(args, continuous_ppo.make_envs(args)),
        torch.randn(9, 11),
        torch.randn(9, 3),
    )
    nn.init.normal_(agent.log_std)
    expected = Normal(agent.actor(obs), agent.log_std.exp())
    assert_close(
        agent.log_prob_and_entropy(obs, actions), (expected.log_prob(actions).sum(1), expected.entropy().sum(1))
    )


def test_the_squashed_gaussian():
    mean, log_std, noise = torch.randn(3, 20, 2, dtype=torch.float64) / 2
    actions, log_probs = sac.squashed_gaussian(mean, log_std, noise)
    assert_close(actions, (mean + log_std.exp() * noise).tanh())
    expected = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform())
    assert_close(log_probs, expected.log_prob(actions).sum(1))
    # Far out, 1 - tanh(u)^2 is 4 exp(-2u).
    _, far_out = sac.squashed_gaussian(tensor([[50.0]]), torch.zeros(1, 1), torch.zeros(1, 1))
    assert far_out.item() == pytest.approx(-0.5 * math.log(2 * math.pi) + 100 - math.log(4))


def test_the_soft_target():
    values = sac.soft_value(tensor([[1.0, 5], [2, 3]]), tensor([-1.0, 2]), tensor(0.5))
    assert values.tolist() == [1.5, 2]
    assert sac.td_target(tensor([1.0, 1]), values, tensor([False, True]), 0.5).tolist() == [1.75, 1]


def test_a_target_network_moves_by_tau():
    target, source = nn.Linear(1, 1), nn.Linear(1, 1)
    nn.init.constant_(target.weight, 1)
    nn.init.constant_(source.weight, 5)
    dqn.move_towards(target, source, 0.25)
    assert (target.weight.item(), source.weight.item()) == (2, 5)
    dqn.move_towards(target, source, 1)
    assert torch.equal(target.bias, source.bias)


@pytest.mark.parametrize("max_grad_norm", [None, 0.05, 100])
def test_adam_is_torchs(max_grad_norm):
    ours, theirs, inputs = nn.Linear(3, 2), nn.Linear(3, 2), torch.randn(50, 8, 3)
    theirs.load_state_dict(ours.state_dict())
    our_adam, their_adam = (
        ppo.Adam(ours.parameters(), 0.01, 1e-3),
        torch.optim.Adam(theirs.parameters(), 0.01, eps=1e-3),
    )
    for batch in inputs:
        our_adam.minimize(ours(batch).square().mean(), max_grad_norm)
        their_adam.zero_grad()
        theirs(batch).square().mean().backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), max_grad_norm or math.inf)
        their_adam.step()
    assert_close(ours.state_dict(), theirs.state_dict())


@seeded
@given(st.lists(st.lists(st.floats(990, 1010), min_size=1, max_size=9), min_size=1, max_size=5))
def test_the_normalizer_holds_the_moments_of_all_that_it_saw(batches):
    normalizer = continuous_ppo.Normalizer(())
    for batch in batches:
        normalizer.update(tensor(batch))
    everything = np.concatenate(batches)
    assert normalizer.mean.item() == pytest.approx(everything.mean(), abs=1e-3)
    assert normalizer.variance.item() == pytest.approx(everything.var(), abs=1e-2)


@seeded
@given(st.integers(1, 30), st.integers(1, 8))
def test_minibatches_hold_every_row_once_and_whole(size, count):
    batch = ppo.Batch(*[torch.arange(size) + 100 * index for index in range(6)])
    parts = list(ppo.minibatches(batch, count, np.random.default_rng(0)))
    assert len(parts) == count
    assert sorted(torch.cat([part.obs for part in parts]).tolist()) == list(range(size))
    assert all(torch.equal(part.returns, part.obs + 500) for part in parts)


@seeded
@given(capacity=st.integers(1, 12), num_envs=st.integers(1, 5), steps=st.integers(1, 9), reload_at=st.integers(0, 8))
def test_the_buffer_samples_the_latest_transitions_whole(capacity, num_envs, steps, reload_at):
    buffer = dqn.ReplayBuffer(capacity, 1, (), np.int64)
    for step, ids in enumerate(np.arange(steps * num_envs).reshape(steps, num_envs)):
        if step == reload_at:
            state, buffer = buffer.state_dict(), dqn.ReplayBuffer(capacity, 1, (), np.int64)
            buffer.load_state_dict(state)
        buffer.add(ids[:, None], ids, -ids, ids[:, None] + 1, ids % 2 == 0)
    batch = buffer.sample(400, np.random.default_rng(0), torch.device("cpu"))
    ids = batch.actions
    assert set(ids.tolist()) == set(range(steps * num_envs)[-capacity:])
    expected = ids[:, None].float(), ids, -ids.float(), ids[:, None] + 1.0, ids % 2 == 0
    assert_close(tuple(batch), expected)


class Doubled(nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


def test_acting_on_arrays_follows_updates_and_edits():
    hooked = nn.Linear(4, 4)
    hooked.register_forward_hook(lambda module, inputs, output: output + 1)
    normalizer = continuous_ppo.Normalizer((3,))
    stock = [normalizer, nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.ReLU()]
    network = nn.Sequential(*stock, Doubled(4, 4), hooked, nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 2, bias=False))
    on_arrays, inputs = ppo.on_arrays(network), torch.randn(5, 3)
    before = on_arrays(inputs.numpy())
    ppo.Adam(network.parameters(), 0.1).minimize(network(inputs).sum())
    normalizer.update(3 * torch.randn(9, 3))
    assert_close(tensor(on_arrays(inputs.numpy())), network(inputs))
    assert not np.allclose(on_arrays(inputs.numpy()), before)

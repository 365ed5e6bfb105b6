"""What A2C, RPO and gSDE each change in PPO: on worked numbers, as identities, and as it is played in a run."""

import copy
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn, tensor
from torch.distributions import Normal
from torch.testing import assert_close

import probes
from catalog import BY_NAME, checkpoint, logged, spy_on
from cleanrl import a2c, a2c_continuous_action, ppo, ppo_continuous_action
from cleanrl import ppo_continuous_action_sde as sde
from cleanrl import rpo_continuous_action as rpo

RPO, SDE = BY_NAME["rpo_continuous_action"], BY_NAME["ppo_continuous_action_sde"]
SIX_ACTIONS = ("probes:Shapes-v0", {"actions": "matrix"})  # with two random numbers for an observation

pytestmark = pytest.mark.usefixtures("seed_torch")


class Gradients:
    """Stands in for the optimizer: it keeps the loss and its gradients, and moves nothing."""

    def __init__(self, weights):
        self.weights = list(weights)

    def minimize(self, loss, max_grad_norm):
        self.loss, self.max_grad_norm = loss.item(), max_grad_norm
        self.gradients = torch.autograd.grad(loss, self.weights)


def new_agent(script, env_id, env_kwargs, **settings):
    args = script.Args(env_id=env_id, env_kwargs=env_kwargs, **settings)
    return script.Agent(args, script.make_envs(args, evaluation=True))


# ---- A2C -------------------------------------------------------------------------------------------------------------


def test_the_a2c_loss():
    log_probs, entropies, values = [tensor(pair, requires_grad=True) for pair in ([-1.0, -2], [0.5, 1.5], [1.0, 5])]
    agent = SimpleNamespace(log_prob_and_entropy=lambda *_: (log_probs, entropies), value=lambda _: values)
    optimizer, args = Gradients([log_probs, entropies, values]), a2c.Args(vf_coef=0.4, ent_coef=0.1, max_grad_norm=7)
    metrics = a2c.a2c_update(agent, optimizer, None, None, tensor([3.0, -1]), tensor([4.0, 12]), args)
    expected = {"policy_loss": (3 - 2) / 2, "value_loss": (9 + 49) / 4, "entropy": 1, "explained_variance": 1 - 4 / 16}
    assert {tag.removeprefix("losses/"): value.item() for tag, value in metrics.items()} == pytest.approx(expected)
    assert (optimizer.loss, optimizer.max_grad_norm) == pytest.approx((0.5 + 0.4 * 14.5 - 0.1, 7))
    assert_close(optimizer.gradients, (tensor([-1.5, 0.5]), tensor([-0.05, -0.05]), tensor([-0.6, -1.4])))


@pytest.mark.parametrize(
    ("script", "relative", "kind"), [(a2c, ppo, "discrete"), (a2c_continuous_action, ppo_continuous_action, "matrix")]
)
def test_the_gradient_of_a2c_is_the_first_full_batch_gradient_of_ppo(script, relative, kind):
    agent, their_agent = [new_agent(module, "probes:Shapes-v0", {"actions": kind}) for module in (script, relative)]
    for weight in agent.parameters():
        nn.init.normal_(weight, std=0.2)
    their_agent.load_state_dict(agent.state_dict())
    obs, advantages = torch.randn(5, 4, 2), torch.randn(5, 4)
    actions = torch.randint(3, [5, 4]) if kind == "discrete" else torch.randn(5, 4, 6)
    with torch.no_grad():
        log_probs, values = their_agent.log_prob_and_entropy(obs, actions)[0], their_agent.value(obs)
    columns = obs, actions, log_probs, values, advantages, advantages + values
    batch = relative.Batch(*[column.flatten(0, 1) for column in columns])

    ours, theirs = Gradients(agent.parameters()), Gradients(their_agent.parameters())
    coefficients = {"ent_coef": 0.3, "vf_coef": 0.7}
    script.a2c_update(agent, ours, obs, actions, advantages, advantages + values, script.Args(**coefficients))
    relative.ppo_update(their_agent, theirs, batch, tensor(0.2), relative.Args(norm_adv=False, **coefficients))
    assert_close(ours.gradients, theirs.gradients)


def test_adam_without_momentum_on_worked_numbers():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = a2c.Adam([weight], 0.1, eps=0, betas=(0, 0.99))
    optimizer.minimize(2 * weight.sum())
    assert weight.item() == pytest.approx(-0.1)  # with no correction it would be ten times that
    optimizer.minimize(-weight.sum())
    assert weight.item() == pytest.approx(-0.1 + 0.1 / math.sqrt((0.99 * 4 + 1) / 1.99), rel=1e-4)


def test_adam_without_momentum_is_rmsprop_corrected_for_its_zero_start():
    ours = nn.Linear(3, 2)
    theirs = copy.deepcopy(ours)
    adam = a2c.Adam(ours.parameters(), 0.01, eps=1e-3, betas=(0, 0.99))
    rmsprop = torch.optim.RMSprop(theirs.parameters(), alpha=0.99)
    for step, batch in enumerate(torch.randn(50, 8, 3), start=1):
        adam.minimize(ours(batch).square().mean())
        correction = math.sqrt(1 - 0.99**step)
        rmsprop.param_groups[0].update(lr=0.01 * correction, eps=1e-3 * correction)
        rmsprop.zero_grad()
        theirs(batch).square().mean().backward()
        rmsprop.step()
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", ["a2c", "a2c_continuous_action"])
def test_a2c_takes_one_rmsprop_step_towards_the_n_step_returns(name, monkeypatch):
    script = BY_NAME[name]
    updates = spy_on(monkeypatch, script.module, "a2c_update")
    monkeypatch.setattr(script.module.Agent, "value", lambda agent, obs: 8 + 0 * agent.critic(obs).squeeze(-1))
    settings = {"num_envs": 1, "num_steps": 3, "total_timesteps": 3, "gamma": 0.5}
    run = script.train(probes.Constant, **settings, **script.only_known(norm_reward=False))
    ((*_, advantages, returns, _),) = updates
    # Each step pays 1, and the value of 8 lies three, two and one steps ahead.
    assert returns.flatten().tolist() == [1.75 + 1, 1.5 + 2, 1 + 4]
    assert_close(advantages, returns - 8)
    optimizer = checkpoint(run)["pieces"]["optimizer"]
    assert (optimizer["steps"], optimizer["betas"].tolist()) == (1, pytest.approx([0, 0.99]))


def test_continuous_ppo_starts_with_the_spread_that_it_is_given():
    agent = new_agent(ppo_continuous_action, *SIX_ACTIONS, log_std_init=-1.5)
    assert agent.log_std.tolist() == [-1.5] * 6


# ---- RPO -------------------------------------------------------------------------------------------------------------


def test_perturbing_is_shifting_the_mean_by_uniform_noise():
    agent = new_agent(rpo, *SIX_ACTIONS)
    nn.init.normal_(agent.log_std, std=0.3)
    batch = rpo.Batch(torch.randn(4000, 2), torch.randn(4000, 6), *torch.randn(4, 4000))
    before = copy.deepcopy(batch)
    perturbed = rpo.perturb(batch, 0.3)
    assert_close(batch, before, rtol=0, atol=0)
    assert_close(perturbed._replace(actions=batch.actions), before, rtol=0, atol=0)

    shifts = batch.actions - perturbed.actions
    quartiles = shifts.quantile(torch.linspace(0, 1, 5), dim=0).T
    assert_close(quartiles, torch.linspace(-0.3, 0.3, 5).expand(6, 5), atol=0.02, rtol=0)
    assert_close(shifts.T.corrcoef(), torch.eye(6), atol=0.06, rtol=0)

    log_probs, _ = agent.log_prob_and_entropy(batch.obs, perturbed.actions)
    expected = Normal(agent.actor(batch.obs) + shifts, agent.log_std.exp()).log_prob(batch.actions).sum(1)
    assert_close(log_probs, expected)
    weights = [agent.log_std, *agent.actor.parameters()]
    assert_close(torch.autograd.grad(log_probs.mean(), weights), torch.autograd.grad(expected.mean(), weights))


def test_a_run_of_rpo_with_alpha_0_is_ppo_bit_for_bit():
    plain = BY_NAME["ppo_continuous_action"].train(total_timesteps=512, run_dir="ppo")
    run = RPO.train(total_timesteps=512, rpo_alpha=0)
    assert_close(checkpoint(run)["pieces"], checkpoint(plain)["pieces"], rtol=0, atol=0)
    for tag in ["charts/episodic_return", "losses/policy_loss", "losses/approx_kl", "eval/episodic_return"]:
        assert logged(run, tag) == logged(plain, tag)


def test_rpo_plays_as_ppo_does_and_shifts_anew_in_each_epoch(monkeypatch):
    settings = {"total_timesteps": 128, "update_epochs": 2, "num_minibatches": 1}
    plain, perturbed = [spy_on(monkeypatch, module, "ppo_update") for module in (ppo_continuous_action, rpo)]
    BY_NAME["ppo_continuous_action"].train(run_dir="ppo", **settings)
    RPO.train(rpo_alpha=0.25, **settings)
    shifts = []
    for (_, _, theirs, *_), (_, _, ours, *_) in zip(plain, perturbed, strict=True):
        assert_close(ours._replace(actions=theirs.actions), theirs, rtol=0, atol=0)
        shifts.append((theirs.actions - ours.actions).flatten().sort().values)  # each epoch has its own order
        assert 0.2 < shifts[-1].abs().max() <= 0.25
    assert not torch.allclose(*shifts, atol=1e-3)


# ---- gSDE ------------------------------------------------------------------------------------------------------------


def test_the_spread_of_the_noise_function():
    features, std = tensor([[3.0, 4], [0, 2], [0, 0]]), tensor([[1.0, 4], [1, 1.25]])
    assert_close(sde.noise_std(features, std.log()), tensor([[5, 13], [2, 2.5], [1e-3, 1e-3]]))


def test_the_spread_sends_no_gradient_into_the_features():
    agent = new_agent(sde, *SIX_ACTIONS)
    _, entropies = agent.log_prob_and_entropy(torch.randn(9, 2), torch.randn(9, 6))
    entropies.mean().backward()
    assert [name for name, weight in agent.named_parameters() if weight.grad is not None] == ["log_std"]
    # Scaling every weight of one action's noise by e adds 1 to the entropy.
    assert_close(agent.log_std.grad.sum(0), torch.ones(6), atol=1e-4, rtol=0)


def first_rollout(monkeypatch, *task, num_envs, num_steps, **settings):
    """The first batch of a gSDE run, with the shape (num_steps, num_envs, ...)."""
    calls = spy_on(monkeypatch, sde, "minibatches")
    sizes = {"num_envs": num_envs, "num_steps": num_steps, "total_timesteps": num_envs * num_steps}
    SDE.train(*task, **sizes, update_epochs=1, **settings)
    return sde.Batch(*[column.unflatten(0, (num_steps, num_envs)) for column in calls[0][0]])


def test_the_spread_is_that_of_the_noise_that_is_played(monkeypatch):
    agent = new_agent(sde, *SIX_ACTIONS)
    agent.log_std.data = torch.randn(256, 6) / 2 + torch.linspace(-3, 1, 6)
    torch.save(agent.state_dict(), "start.pt")
    batch = first_rollout(monkeypatch, *SIX_ACTIONS, num_envs=4, num_steps=300, sde_sample_freq=1, init_from="start.pt")
    with torch.no_grad():
        features = agent.features(batch.obs)
        policy = Normal(agent.mean_layer(features), sde.noise_std(features, agent.log_std))
    deviations = ((batch.actions - policy.mean) / policy.stddev).flatten(0, 1)
    assert_close(deviations.mean(0), torch.zeros(6), atol=0.1, rtol=0)
    assert_close(deviations.T.cov(), torch.eye(6), atol=0.15, rtol=0)
    assert_close(batch.log_probs, policy.log_prob(batch.actions).sum(-1))


@pytest.mark.parametrize("period", [1, 4, 5])
def test_each_environment_keeps_its_own_noise_function_for_sde_sample_freq_steps(period, monkeypatch):
    # Two observations take turns, so an action repeats just where the observation and the noise function both do.
    batch = first_rollout(monkeypatch, probes.Alternating, num_envs=2, num_steps=12, sde_sample_freq=period)
    causes = tensor([[step // period, step % 2, env] for step in range(12) for env in range(2)])
    actions = batch.actions.flatten()
    assert torch.equal((actions[:, None] - actions).abs() < 1e-6, (causes[:, None] == causes).all(-1))


def test_the_noise_depends_on_the_observation_and_scales_with_log_std_init(monkeypatch):
    monkeypatch.setattr(sde.Adam, "minimize", lambda *_: None)  # so that the saved agent is the one that played
    noises = []
    for log_std in [-1.0, -3.0]:
        settings = {"num_envs": 2, "num_steps": 4, "log_std_init": log_std, "run_dir": f"run{log_std}"}
        batch = first_rollout(monkeypatch, probes.Alternating, norm_obs=False, **settings)
        agent, _ = SDE.load(Path(settings["run_dir"]))
        noises.append(batch.actions - agent.mean_layer(agent.features(batch.obs)))
    assert_close(noises[0], math.exp(2) * noises[1], atol=1e-4, rtol=0)
    assert (noises[0][0] - noises[0][1]).abs().min() > 1e-3

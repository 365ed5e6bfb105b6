"""What A2C, RPO and gSDE each change in PPO: on worked numbers, as identities, and as it is played in a run."""

import copy
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.distributions import Normal
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

import probes
from catalog import BY_NAME, checkpoint, logged, optimizer_steps, spy_on
from cleanrl import a2c, a2c_continuous_action, ppo, ppo_continuous_action
from cleanrl import ppo_continuous_action_sde as sde
from cleanrl import rpo_continuous_action as rpo

RPO, SDE = BY_NAME["rpo_continuous_action"], BY_NAME["ppo_continuous_action_sde"]
SIX_ACTIONS = ("probes:Shapes-v0", {"actions": "matrix"})  # with two random numbers for an observation

pytestmark = pytest.mark.usefixtures("seed_torch")


def new_agent(script, env_id, env_kwargs, **settings):
    args = script.Args(env_id=env_id, env_kwargs=env_kwargs, **settings)
    return script.Agent(args, script.make_envs(args, evaluation=True))


# ---- What they share -------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("name", ["ppo_continuous_action", "a2c_continuous_action", RPO.name, SDE.name])
def test_the_first_update_sees_the_standardised_observations_that_the_policy_saw(name, monkeypatch):
    script, inputs = BY_NAME[name], {}

    def note_inputs(method):
        original = getattr(script.module.Agent, method)

        def noting(agent, seen):
            inputs.setdefault((method, agent.training), []).append(seen.clone())
            return original(agent, seen)

        monkeypatch.setattr(script.module.Agent, method, noting)

    note_inputs("policy")
    note_inputs("value")
    observed = spy_on(monkeypatch, script.module.Normalizer, "observe")
    settings = {"num_envs": 2, "num_steps": 8, "total_timesteps": 16, "norm_obs": True, "norm_reward": False}
    run = script.train(probes.Lottery, compile=False, **settings, **script.only_known(update_epochs=1))

    raw = np.array([samples.numpy() for _, samples in observed], float)  # near 1,000
    assert raw.shape == (9, 2, 2)
    assert script.load(run)[0].normalizer.count == 18
    histories = [np.concatenate(raw[: step + 1]) for step in range(8)]
    expected = [(so_far[-2:] - so_far.mean(0)) / np.sqrt(so_far.var(0) + 1e-8) for so_far in histories]
    played = torch.cat(inputs["policy", False][:8])
    assert_close(played, tensor(np.concatenate(expected)).float())
    for method in ["policy", "value"]:
        assert sorted(torch.cat(inputs[method, True]).tolist()) == sorted(played.tolist())


@pytest.mark.parametrize(
    "name", ["ppo", "ppo_continuous_action", "a2c", "a2c_continuous_action", RPO.name, SDE.name, "pqn"]
)
def test_each_step_has_a_clipped_gradient_and_the_learning_rate_of_its_rollouts_start(name):
    script, norms, rates = BY_NAME[name], [], []

    def note(optimizer, *_):
        (group,) = optimizer.param_groups
        norms.append(torch.cat([weight.grad.ravel() for weight in group["params"]]).norm().item())
        rates.append(group["lr"])

    settings = {"num_envs": 2, "num_steps": 4, "total_timesteps": 32, "learning_rate": 0.004, "anneal_lr": True}
    with register_optimizer_step_pre_hook(note):
        run = script.train(
            probes.Lottery, max_grad_norm=0.01, **settings, **script.only_known(update_epochs=1, num_minibatches=1)
        )
    assert norms == pytest.approx([0.01] * 4, rel=1e-3)
    assert rates == logged(run, "charts/learning_rate") == pytest.approx([0.004, 0.003, 0.002, 0.001])


# ---- A2C -------------------------------------------------------------------------------------------------------------


def test_the_a2c_loss():
    log_probs, entropies, values = [tensor(pair, requires_grad=True) for pair in ([-1.0, -2], [0.5, 1.5], [1.0, 5])]
    policy, args = (
        SimpleNamespace(log_prob=lambda _: log_probs, entropy=lambda: entropies),
        a2c.Args(vf_coef=0.4, ent_coef=0.1),
    )
    loss, metrics = a2c.a2c_loss(policy, values, None, tensor([3.0, -1]), tensor([4.0, 12]), args)
    expected = {"policy_loss": (3 - 2) / 2, "value_loss": (9 + 49) / 4, "entropy": 1, "explained_variance": 1 - 4 / 16}
    assert {tag.removeprefix("losses/"): value.item() for tag, value in metrics.items()} == pytest.approx(expected)
    assert loss.item() == pytest.approx(0.5 + 0.4 * 14.5 - 0.1)
    gradients = torch.autograd.grad(loss, [log_probs, entropies, values])
    assert_close(gradients, (tensor([-1.5, 0.5]), tensor([-0.05, -0.05]), tensor([-0.6, -1.4])))


@pytest.mark.parametrize(
    ("script", "relative", "kind"), [(a2c, ppo, "discrete"), (a2c_continuous_action, ppo_continuous_action, "matrix")]
)
def test_the_gradient_of_a2c_is_the_first_full_batch_gradient_of_ppo(script, relative, kind):
    agent, their_agent = [new_agent(module, "probes:Shapes-v0", {"actions": kind}) for module in (script, relative)]
    for weight in agent.parameters():
        nn.init.normal_(weight, std=0.2)
    their_agent.load_state_dict(agent.state_dict())
    obs, advantages = torch.randn(20, 2), torch.randn(20)
    actions = torch.randint(3, [20]) if kind == "discrete" else torch.randn(20, 6)
    with torch.no_grad():
        log_probs, values = their_agent.policy(obs).log_prob(actions), their_agent.value(obs)
    batch = relative.Batch(obs, actions, log_probs, values, advantages, advantages + values)

    coefficients = {"ent_coef": 0.3, "vf_coef": 0.7}
    args, their_args = script.Args(**coefficients), relative.Args(norm_adv=False, **coefficients)
    ours, _ = script.a2c_loss(agent.policy(obs), agent.value(obs), actions, advantages, batch.returns, args)
    theirs, _ = relative.ppo_loss(their_agent.policy(obs), their_agent.value(obs), batch, tensor(0.2), their_args)
    assert_close(
        torch.autograd.grad(ours, [*agent.parameters()]), torch.autograd.grad(theirs, [*their_agent.parameters()])
    )


@pytest.mark.parametrize("name", ["a2c", "a2c_continuous_action"])
def test_the_optimizer_of_a2c_is_rmsprop_corrected_for_its_zero_start(name):
    history = []

    def note(optimizer, *_):
        weights = optimizer.param_groups[0]["params"]
        history.append(
            [
                torch.cat([part.detach().ravel() for part in parts])
                for parts in (weights, [weight.grad for weight in weights])
            ]
        )

    with register_optimizer_step_pre_hook(note):
        BY_NAME[name].train(num_envs=2, num_steps=4, total_timesteps=80, learning_rate=0.01, anneal_lr=False)
    assert len(history) == 10
    theirs = nn.Parameter(history[0][0].clone())
    rmsprop = torch.optim.RMSprop([theirs], alpha=0.99)
    for step, (ours, gradient) in enumerate(history, start=1):
        assert_close(ours, theirs.detach())
        correction = math.sqrt(1 - 0.99**step)  # without it, the first step would be ten times as long
        rmsprop.param_groups[0].update(lr=0.01 * correction, eps=1e-5 * correction)
        theirs.grad = gradient
        rmsprop.step()


@pytest.mark.parametrize("name", ["a2c", "a2c_continuous_action"])
def test_a2c_takes_one_step_towards_the_n_step_returns(name, monkeypatch):
    script = BY_NAME[name]
    updates = spy_on(monkeypatch, script.module, "a2c_loss")
    monkeypatch.setattr(script.module.Agent, "value", lambda agent, obs: 8 + 0 * agent.critic(obs).squeeze(-1))
    settings = {"num_envs": 1, "num_steps": 3, "total_timesteps": 3, "gamma": 0.5}
    run = script.train(probes.Constant, **settings, **script.only_known(norm_reward=False))
    ((*_, advantages, returns, _),) = updates
    # Each step pays 1, and the value of 8 lies three, two and one steps ahead.
    assert returns.flatten().tolist() == [1.75 + 1, 1.5 + 2, 1 + 4]
    assert_close(advantages, returns - 8)
    assert optimizer_steps(run) == [1]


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

    log_probs = agent.policy(batch.obs).log_prob(perturbed.actions)
    expected = Normal(agent.actor[1](batch.obs) + shifts, agent.log_std.exp()).log_prob(batch.actions).sum(1)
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
    plain, perturbed = [spy_on(monkeypatch, module, "ppo_loss") for module in (ppo_continuous_action, rpo)]
    BY_NAME["ppo_continuous_action"].train(run_dir="ppo", **settings)
    RPO.train(rpo_alpha=0.25, **settings)
    shifts = []
    for (_, _, theirs, *_), (_, _, ours, *_) in zip(plain, perturbed, strict=True):
        # Drawing the shifts changes the order of later rows.
        theirs, ours = [rpo.Batch(*[part[batch.log_probs.argsort()] for part in batch]) for batch in (theirs, ours)]
        assert_close(ours._replace(actions=theirs.actions), theirs, rtol=0, atol=0)
        shifts.append(theirs.actions - ours.actions)
        assert 0.2 < shifts[-1].abs().max() <= 0.25
    assert not torch.allclose(*shifts, atol=1e-3)


# ---- gSDE ------------------------------------------------------------------------------------------------------------


def test_the_spread_of_the_noise_function():
    features, std = tensor([[3.0, 4], [0, 2], [0, 0]]), tensor([[1.0, 4], [1, 1.25]])
    assert_close(sde.noise_std(features, std.log()), tensor([[5, 13], [2, 2.5], [1e-3, 1e-3]]))


def test_the_spread_sends_no_gradient_into_the_features():
    agent = new_agent(sde, *SIX_ACTIONS)
    agent.policy(torch.randn(9, 2)).entropy().mean().backward()
    assert [name for name, weight in agent.named_parameters() if weight.grad is not None] == ["log_std"]
    # Scaling every weight of one action's noise by e adds 1 to the entropy.
    assert_close(agent.log_std.grad.sum(0), torch.ones(6), atol=1e-4, rtol=0)


def first_rollout(monkeypatch, *task, num_envs, num_steps, **settings):
    """The first batch of a gSDE run, with the shape (num_steps, num_envs, ...)."""
    calls = spy_on(monkeypatch, sde, "ppo_loss")
    monkeypatch.setattr(torch, "randperm", torch.arange)  # so that the rows stay in their order
    sizes = {"num_envs": num_envs, "num_steps": num_steps, "total_timesteps": num_envs * num_steps}
    SDE.train(*task, **sizes, update_epochs=1, num_minibatches=1, **settings)
    return sde.Batch(*[column.unflatten(0, (num_steps, num_envs)) for column in calls[0][2]])


def test_the_spread_is_that_of_the_noise_that_is_played(monkeypatch):
    agent = new_agent(sde, *SIX_ACTIONS)
    agent.log_std.data = torch.randn(256, 6) / 2 + torch.linspace(-3, 1, 6)
    torch.save(agent.state_dict(), "start.pt")
    batch = first_rollout(monkeypatch, *SIX_ACTIONS, num_envs=4, num_steps=300, sde_sample_freq=1, init_from="start.pt")
    with torch.no_grad():
        features = agent.features[1:](batch.obs)
        policy = Normal(agent.mean_layer(features), sde.noise_std(features, agent.log_std))
    deviations = ((batch.actions - policy.mean) / policy.stddev).flatten(0, 1)
    assert_close(deviations.mean(0), torch.zeros(6), atol=0.1, rtol=0)
    assert_close(deviations.T.cov(), torch.eye(6), atol=0.15, rtol=0)
    assert_close(batch.log_probs, policy.log_prob(batch.actions).sum(-1))


@pytest.mark.parametrize("period", [1, 4, 5])
def test_each_environment_keeps_its_own_noise_function_for_sde_sample_freq_steps(period, monkeypatch):
    # Two observations take turns, so an action repeats just where the observation and the noise function both do.
    batch = first_rollout(
        monkeypatch, probes.Alternating, num_envs=2, num_steps=12, sde_sample_freq=period, norm_obs=False
    )
    causes = tensor([[step // period, step % 2, env] for step in range(12) for env in range(2)])
    actions = batch.actions.flatten()
    assert torch.equal((actions[:, None] - actions).abs() < 1e-6, (causes[:, None] == causes).all(-1))


def test_the_noise_depends_on_the_observation_and_scales_with_log_std_init(monkeypatch):
    noises = []
    for log_std in [-1.0, -3.0]:
        settings = {"num_envs": 2, "num_steps": 4, "log_std_init": log_std, "run_dir": f"run{log_std}"}
        # With such a learning rate, the saved agent is the one that played.
        batch = first_rollout(monkeypatch, probes.Alternating, norm_obs=False, learning_rate=1e-20, **settings)
        agent, _ = SDE.load(Path(settings["run_dir"]))
        noises.append(batch.actions - agent.mean_layer(agent.features(batch.obs)))
    assert_close(noises[0], math.exp(2) * noises[1], atol=1e-4, rtol=0)
    assert (noises[0][0] - noises[0][1]).abs().min() > 1e-3

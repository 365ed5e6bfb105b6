"""From the same weights and data, A2C, gSDE, recurrence and masks arrive where Stable-Baselines3 and its contrib do."""

import math

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from sb3_contrib.common.maskable.distributions import make_masked_proba_distribution
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from torch import nn
from torch.testing import assert_close

from cleanrl import a2c, a2c_continuous_action, ppo_composite, ppo_lstm
from cleanrl import ppo_continuous_action_sde as sde
from composite_tasks import ANSWERS
from oracle import descend, pair_up, weights

pytestmark = pytest.mark.usefixtures("seed_torch")


def new_agent(script, **settings):
    args = script.Args(**settings)
    args.norm_obs = False
    return script.Agent(args, script.make_envs(args, evaluation=True)), args


def play(model):
    """One rollout, which stays in the model's buffer too."""
    _, callback = model._setup_learn(model.n_steps)
    model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)
    return next(model.rollout_buffer.get())


@pytest.mark.parametrize(("script", "env_id"), [(a2c, "CartPole-v1"), (a2c_continuous_action, "Hopper-v5")])
def test_a2c_updates(script, env_id):
    # Theirs has no factor of a half in the value loss.
    model = sb3.A2C("MlpPolicy", env_id, seed=0, device="cpu", n_steps=40, ent_coef=0.1, vf_coef=0.25)
    data, policy = play(model), model.policy
    agent, args = new_agent(script, env_id=env_id, ent_coef=0.1, vf_coef=0.5)
    networks = policy.mlp_extractor.policy_net, policy.action_net, policy.mlp_extractor.value_net, policy.value_net
    check = pair_up(agent.parameters(), [*policy.parameters(recurse=False), *weights(*networks)])
    actions = data.actions.long().flatten() if script is a2c else data.actions
    obs = data.observations.float()
    optimizer = torch.optim.Adam(agent.parameters(), 3e-3, betas=(0.0, 0.99), eps=1e-5)
    for step in range(1, 7):
        loss, _ = script.a2c_loss(agent.policy(obs), agent.value(obs), actions, data.advantages, data.returns, args)
        descend(optimizer, loss, args.max_grad_norm)
        # Their RMSProp is not corrected for its zero start. Scaling its step size and epsilon comes to the same.
        correction = math.sqrt(1 - 0.99**step)
        model.lr_schedule = lambda _, correction=correction: 3e-3 * correction
        policy.optimizer.param_groups[0]["eps"] = 1e-5 * correction
        model.train()
    check()


def test_gsde_log_probabilities_and_entropies():
    agent, _ = new_agent(sde, env_id="Hopper-v5")
    nn.init.normal_(agent.log_std, mean=-2)
    obs, actions = torch.randn(9, 11), torch.randn(9, 3)
    features, theirs = agent.features(obs), StateDependentNoiseDistribution(3)
    theirs.proba_distribution(agent.mean_layer(features), agent.log_std, features)
    ours = agent.policy(obs)
    assert_close((ours.log_prob(actions), ours.entropy()), (theirs.log_prob(actions), theirs.entropy()))


def test_gsde_updates():
    networks = {"net_arch": [256, 256], "activation_fn": nn.ReLU, "ortho_init": False, "log_std_init": -2}
    settings = {"n_steps": 64, "n_epochs": 6, "ent_coef": 0.01, "vf_coef": 0.5, "learning_rate": 1e-3}
    model = sb3.PPO("MlpPolicy", "Hopper-v5", seed=0, device="cpu", use_sde=True, policy_kwargs=networks, **settings)
    data, policy = play(model), model.policy
    agent, args = new_agent(sde, env_id="Hopper-v5", ent_coef=0.01, vf_coef=1.0, clip_vloss=False)
    hidden = policy.mlp_extractor
    check = pair_up(
        [agent.log_std, *weights(agent.features, agent.mean_layer, agent.critic)],
        [policy.log_std, *weights(hidden.policy_net, policy.action_net, hidden.value_net, policy.value_net)],
    )
    obs = data.observations.float()
    batch = sde.Batch(obs, data.actions, data.old_log_prob, data.old_values, data.advantages, data.returns)
    optimizer = torch.optim.Adam(agent.parameters(), 1e-3, eps=1e-5)
    for _ in range(6):
        loss, _ = sde.ppo_loss(agent.policy(obs), agent.value(obs), batch, torch.tensor(0.2), args)
        descend(optimizer, loss, args.max_grad_norm)
    model.train()
    assert model.logger.name_to_value["train/clip_fraction"] > 0
    check()


def test_unrolling_across_episode_ends():
    agent, _ = new_agent(ppo_lstm, lstm_size=5)
    lstm = nn.LSTM(4, 5)
    pair_up(agent.lstm.parameters(), lstm.parameters())
    obs, first_states, ended = torch.randn(3, 8, 4), torch.randn(3, 10), torch.rand(3, 8) < 0.3
    starts = nn.functional.pad(ended[:, :-1].float(), (1, 0))
    theirs, _ = RecurrentActorCriticPolicy._process_sequence(
        obs.flatten(0, 1), first_states.unsqueeze(0).chunk(2, dim=-1), starts.flatten(), lstm
    )
    assert starts.any()
    assert_close(ppo_lstm.unroll(agent, obs, first_states, ended).flatten(0, 1), theirs)


@pytest.mark.parametrize(
    ("kind", "mask", "action"),
    [
        ("discrete", [1, 0, 1, 1], [2]),
        ("multi_discrete", [0, 1, 1, 1, 0, 1, 1, 0, 1], [2, 0, 3]),
        ("multi_binary", [1, 1, 0, 1, 1, 0], [0, 1, 0]),
    ],
)
def test_a_mask_that_was_written_for_maskable_ppo_means_the_same(kind, mask, action):
    agent, _ = new_agent(ppo_composite, env_id="composite_tasks:Questions-v0", env_kwargs={"actions": kind})
    nn.init.normal_(agent.actor[-1][-1].weight)
    obs, actions = torch.tensor([[1.0, 0, *mask]]), torch.tensor([action]).float()
    theirs = make_masked_proba_distribution(ANSWERS[kind][0]).proba_distribution(agent.actor(obs))
    theirs.apply_masking(np.array(mask, bool))
    expected = theirs.log_prob(actions.flatten() if kind == "discrete" else actions), theirs.entropy()
    ours = agent.policy(obs)
    assert_close((ours.log_prob(actions), ours.entropy()), expected)

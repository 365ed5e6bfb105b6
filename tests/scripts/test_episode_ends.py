"""What is learned and logged where episodes end."""

import numpy as np
import pytest
import torch

import probes
from catalog import (
    SCRIPTS,
    Script,
    case,
    each_family_of_players,
    logged,
    result,
    scripts_where,
    scripts_with,
    spy_on,
    stored_transitions,
)
from cleanrl.tools.scripts import load_script
from mutants import faults_of, plant


def train_critic(script, env, kwargs=None):
    """Train with nothing between the rewards and the values: no scaling, no entropy bonus, no clipping."""
    plain = script.only_known(norm_reward=False, norm_obs=False, clip_vloss=False, autotune=False, alpha=0)
    fast = script.only_known(learning_rate=0.01, tau=1, target_network_frequency=8, train_frequency=1, num_steps=16)
    fast |= script.only_known(renorm_momentum=0.8)  # statistics that keep up with so short a run
    fast |= script.only_known(anneal_lr=True, e_auxiliary=4)  # one pass would leave PPG's trunk in mid-swing
    fast |= script.only_known(init_lr=0.003)
    if script.pixels:  # a deep network of ReLUs dies of larger steps
        fast |= script.only_known(learning_rate=0.002)
    if script.tabular:
        fast["learning_rate"] = 0.5
    steps = 700 if script.has("buffer_size") or script.offline or script.tabular else 4096
    agent, _ = script.load(script.train(env, kwargs, total_timesteps=steps, **plain, **fast))
    return agent


# With gamma 0.9 and a reward of 1 a step: 1 / (1 - 0.9) if the task goes on, and 1 if it ends after one step.
ENDINGS = {
    "time limit": ({"length": 5}, 10),
    "termination": ({"length": 1, "terminated": True, "truncated": False}, 1),
    "both at once": ({"length": 1, "terminated": True, "truncated": True}, 1),
}
ENDING_OF_FAULT = {
    "no bootstrap at a time limit": "time limit",
    "no done mask": "termination",
    "no target update": "time limit",
}


def learns_the_value(script, ending):
    kwargs, expected = ENDINGS[ending]
    # A critic with memory counts steps. Past a fixed limit it is never trained, so it may settle on any value there.
    task = probes.CutAtRandom if ending == "time limit" and script.has("sequence_length") else probes.Constant
    return script.value(train_critic(script, task, kwargs), [1]) == pytest.approx(expected, rel=0.05)


# The others take their targets from the same functions, and the tests below show what they pass to them.
@scripts_where(lambda script: script.has("gamma") and script.bootstraps, quick=["ppo", "dqn"])
@pytest.mark.parametrize("ending", ["time limit", pytest.param("termination", marks=pytest.mark.slow), "both at once"])
def test_the_value_of_a_constant_reward(script, ending):
    assert learns_the_value(script, ending)


@pytest.mark.parametrize(
    ("name", "fault", "ending"),
    [
        case(script.name, fault, ending, is_quick=script.name == "dqn" and ending == "termination")
        for script in SCRIPTS
        for fault, ending in ENDING_OF_FAULT.items()
        if fault in faults_of(script)
    ],
)
def test_that_test_fails_on_a_broken_script(name, fault, ending):
    assert not learns_the_value(Script(load_script(plant(name, fault))), ending)


def first_environment(column):
    """Of a rollout's column, (num_steps, ...). With turns, the other environments' steps follow."""
    return column.reshape(len(column), -1)[:, 0]


@scripts_with("num_steps")
def test_a_one_step_episode_takes_no_credit_for_the_next(script, monkeypatch):
    name = "gae" if script.has("gae_lambda") else "lambda_returns"
    function, calls = getattr(script.module, name), spy_on(monkeypatch, script.module, name)
    size = {"num_envs": script.fewest_envs, "num_steps": 16, "total_timesteps": 16 * script.fewest_envs}
    script.train(probes.Alternating, **size, **script.hasty, **script.only_known(norm_reward=False))
    returns = function(*calls[0]) + (calls[0][1] if name == "gae" else 0)
    prize = 1 if hasattr(script.module, "LargestReward") else 100
    assert first_environment(returns)[:4].tolist() == pytest.approx([0, prize, 0, prize], abs=1e-4)


@scripts_where(lambda script: script.has("buffer_size") and not script.camera)  # test_drqv2.py has that one
def test_a_one_step_episode_has_its_reward_as_its_target(script, monkeypatch):
    name = "project_distribution" if script.has("n_step") else "td_target"
    function, calls = getattr(script.module, name), spy_on(monkeypatch, script.module, name)
    script.train(probes.Alternating, total_timesteps=212)
    targets = calls[-1][0] if script.has("n_step") else function(*calls[-1])
    targets = targets[0] if script.has("horizon") else targets  # a sequence's later steps are beyond its episode
    assert set(targets.flatten().tolist()) == {0, 100}


@scripts_where(lambda script: script.has("buffer_size") and script.pixels and not script.camera)
def test_stored_frames_are_one_step_apart(script, monkeypatch):
    calls = spy_on(monkeypatch, script.module.FrameBuffer, "add")
    script.train(probes.Stepping, num_envs=2, learning_starts=16, total_timesteps=20, **script.hasty)
    _, obs, _, _, next_obs, terminated, truncated = map(np.array, zip(*calls, strict=True))
    images = np.concatenate([script.shown(seen).numpy() for seen in probes.Stepping.OBSERVATIONS])
    counts = np.array([[0, 1, 2, 3, 4] * 2] * 2).T
    assert np.array_equal(obs, images[counts])
    assert np.array_equal(next_obs, images[counts + 1])
    assert np.array_equal(truncated, counts == 4)
    assert not terminated.any()


@scripts_where(lambda script: script.has("buffer_size") and not script.pixels)
def test_stored_pairs_are_one_step_apart(script):
    run = script.train(probes.Counter, num_envs=2, total_timesteps=210, **script.only_known(num_goals=0))
    obs, _, _, next_obs, terminated, *_ = stored_transitions(run)
    assert len(obs) == result(run)["global_step"] == 210
    assert torch.equal(next_obs, obs + 1)
    assert terminated.sum() == 105 // 3  # the episodes of 5 steps end at a time limit


@scripts_where(lambda script: script.has("num_steps") and (script.pixels or script.many_agents))
def test_each_step_is_bootstrapped_from_what_it_really_led_to(script, monkeypatch):
    # These scripts keep features or views in the place of next observations, so it is the values that are compared.
    calls = spy_on(monkeypatch, script.module, "gae" if script.has("gae_lambda") else "lambda_returns")
    frozen = script.only_known(learning_rate=1e-30, norm_obs=False, norm_value=False)
    run = script.train(probes.Stepping, num_envs=2, num_steps=10, total_timesteps=20, **frozen, **script.hasty)
    agent, episode = script.load(run)[0], probes.Stepping.OBSERVATIONS
    worth = [script.value(agent, episode[count], earlier=episode[:count]) for count in range(1, 6)]
    next_values, terminated, truncated = [first_environment(part)[:10] for part in calls[0][-5:-2]]
    assert next_values.tolist() == pytest.approx(worth * 2, abs=1e-3 * np.ptp(worth))
    assert (terminated.any(), truncated.tolist()) == (False, [False, False, False, False, True] * 2)


@scripts_where(  # ppo_trxl keeps no next observations, and test_transformer.py checks its next values
    lambda script: (
        script.has("num_steps") and not script.pixels and not script.many_agents and script.name != "ppo_trxl"
    )
)
def test_rollout_pairs_are_one_step_apart(script, monkeypatch):
    stacker = (torch, "stack") if script.has("logged_envs") else (script.module.Run, "tensor")
    calls = spy_on(monkeypatch, *stacker)
    script.train(probes.Counter, num_envs=2, num_steps=15, total_timesteps=30, **script.only_known(norm_obs=False))
    columns = [torch.tensor(np.array(data)) for *_, data in calls if isinstance(data, tuple)]
    if script.has("critic_groups"):
        assert torch.equal(columns.pop(1), columns[0])  # its critic has a column of its own
    obs, next_obs = columns[0][..., :1], columns[3][..., :1]
    assert sorted(obs[..., 0].T.tolist()) == [[0, 1, 2] * 5, [0, 1, 2, 3, 4] * 3]
    is_used = ~columns[4] if script.name == "ppo_population" else ...  # it skips what follows a termination
    assert torch.equal(next_obs[is_used], obs[is_used] + 1)


@each_family_of_players
def test_episodes_that_end_together_are_all_logged(script):
    # Eight steps of each environment, with no warm-up before them.
    settings = script.hasty | script.only_known(num_steps=4, learning_starts=28, num_iterations_obs_norm_init=0)
    run = script.train(probes.Constant, {"length": 3}, total_timesteps=32, **settings)
    episodes = 32 // 3 if script.one_env else 4 // script.fewest_envs * (8 // 3)
    assert logged(run, "charts/episodic_return") == [3] * episodes
    assert logged(run, "charts/episodic_length") == [3] * episodes


@scripts_where(
    lambda script: not (script.many_agents or script.offline), quick=["ppo", "dqn", "ppo_atari"]
)  # Gymnasium's only
def test_a_users_wrapper_may_end_episodes_and_reshape_rewards(script, monkeypatch):
    wrappers, vectorize = script.module.gym.wrappers, script.module.vectorize

    def wrap(make_env):
        return wrappers.TransformReward(wrappers.TimeLimit(make_env(), 2), lambda reward: 50 * reward)

    monkeypatch.setattr(script.module, "vectorize", lambda make_env, *rest: vectorize(lambda: wrap(make_env), *rest))
    run = script.train(probes.Constant, **script.hasty)
    assert logged(run, "charts/episodic_return") == [2] * 128
    assert result(run)["eval_returns"] == [2]


@scripts_with("norm_reward")
def test_reward_scaling_forgets_the_last_episode(script, monkeypatch):
    updates = spy_on(monkeypatch, script.module.Normalizer, "observe")
    advantages = spy_on(monkeypatch, script.module, "gae")
    settings = {"num_envs": 1, "num_steps": 5, "total_timesteps": 10, "gamma": 0.99} | script.only_known(norm_obs=False)
    script.train(probes.Constant, {"length": 2}, **settings)
    assert torch.cat([samples for _, samples in updates]).tolist() == pytest.approx([1, 1.99] * 5)
    assert advantages[1][0].flatten().tolist() == pytest.approx([1 / np.std([1, 1.99])] * 5, rel=1e-4)

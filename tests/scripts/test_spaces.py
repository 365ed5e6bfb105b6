"""Any space that an algorithm can take works, and any other is refused with the name of a script that can."""

import numpy as np
import pytest
import torch

import probes
from catalog import FAMILIES, every_script_but_quickly, logged, one_script, result, scripts_where, vectors_and
from cleanrl.tools.check.trials import first_difference

SHAPES = "probes:Shapes-v0"
UNSQUASHED = ["ppo_continuous_action", "a2c_continuous_action", "ppo_composite", "mappo_pettingzoo"]


def actions_taken(script, actions, **settings):
    probes.Shapes.seen.clear()
    script.train(SHAPES, {"actions": actions}, **settings)
    return np.array(probes.Shapes.seen)


# The scripts for pixels take images, below, and refuse the rest.
@scripts_where(
    lambda script: not (script.pixels or script.tabular), quick=["ppo", "sac_her", "ppo_composite", "mappo_pettingzoo"]
)
@pytest.mark.parametrize("observations", ["discrete", "tuple", "nested", "float64", "scalar", "image"])
def test_observation_spaces(script, observations):
    kwargs = {"observations": observations, "actions": "uneven" if script.continuous else "discrete"}
    run = script.train(SHAPES, kwargs, total_timesteps=212, **script.hasty)
    assert result(run)["eval_returns"] == [4]


@scripts_where(lambda script: script.pixels, quick=["dqn_atari", "ppo_procgen", "ppo_pettingzoo_ma_atari"])
@pytest.mark.parametrize("observations", ["image", "grey", "one channel"])
def test_images_of_any_size_in_colour_or_grey(script, observations):
    settings = script.hasty | script.only_known(num_steps=4, learning_starts=12)
    kwargs = {"observations": observations, "actions": "uneven" if script.continuous else "discrete"}
    run = script.train(total_timesteps=16, **settings, **script.unpainted(SHAPES, kwargs))
    assert result(run)["eval_returns"] == [4]


@one_script
def test_discrete_observations_become_one_hot(script):
    envs = script.module.make_envs(script.args(SHAPES, {"observations": "discrete"}, num_envs=20))
    obs, _ = envs.reset(seed=0)
    assert obs.dtype == np.float32
    assert {tuple(row) for row in obs} == {tuple(row) for row in np.eye(3)}


@one_script
def test_fractions_are_kept_where_whole_numbers_were_declared(script):
    envs = script.module.make_envs(script.args(probes.Misdeclared, num_envs=1))
    envs.reset(seed=0)
    assert envs.step(np.array([0]))[0].tolist() == [[0.75]]


@scripts_where(lambda script: hasattr(script.module, "true_next_parts"))
def test_true_next_obs_of_a_dict(script):
    obs = {"angle": np.array([[1.0], [2.0]]), "goal": np.array([3, 4])}
    info = {"final_obs": [None, {"angle": np.array([7.0]), "goal": 8}], "_final_obs": np.array([False, True])}
    reached = script.module.true_next_parts(obs, info)
    assert (reached["angle"].tolist(), reached["goal"].tolist()) == ([[1], [7]], [3, 8])
    assert obs["goal"].tolist() == [3, 4]


@scripts_where(lambda script: not (script.continuous or script.offline), quick=vectors_and("ppo_atari"))
@pytest.mark.parametrize(
    ("actions", "expected"), [("discrete", {-1, 0, 1}), pytest.param("single", {0}, marks=pytest.mark.slow)]
)
def test_every_discrete_action_is_reached_and_no_other(script, actions, expected):
    short = script.hasty | script.only_known(num_steps=16, learning_starts=56, exploration_fraction=1, noisy_std=5)
    short |= {"num_envs": script.fewest_envs}  # Rainbow's noise is drawn once for all environments
    assert set(actions_taken(script, actions, total_timesteps=64, **short)) == expected


@scripts_where(
    lambda script: (hasattr(script.module, "Rescale") and not script.offline) or script.name == "mappo_pettingzoo",
    quick=FAMILIES,
)
@pytest.mark.parametrize("actions", ["uneven", "float64", "matrix", "scalar"])
def test_actions_span_each_dimension_and_stay_inside(script, actions):
    settings = script.only_known(learning_starts=248) | script.hasty
    if script.name == "ppo_continuous_action_sde":  # its default noise is too small to reach the bounds
        settings |= {"log_std_init": -1, "learning_rate": 1e-9}
    space, taken = probes.ACTION_SPACES[actions], actions_taken(script, actions, **settings)
    positions = (taken - space.low) / (space.high - space.low)
    assert (positions.min(0) < 0.05).all()
    assert (positions.max(0) > 0.95).all()
    assert positions.mean(0) == pytest.approx(0.5, abs=0.15)


@scripts_where(lambda script: hasattr(script.module, "Rescale"))
@pytest.mark.parametrize("actions", ["uneven", "float64"])
def test_the_ends_of_the_policys_range_are_the_bounds(script, actions):
    space = probes.ACTION_SPACES[actions]
    rescale, ends = script.module.Rescale(space), np.float32([[-1, -1], [1, 1], [-7, -7], [7, 7]])
    scaled = rescale(torch.tensor(ends)).numpy()
    assert all(space.contains(action) for action in scaled)
    assert scaled == pytest.approx(np.array([space.low, space.high] * 2))


@scripts_where(lambda script: script.name in UNSQUASHED)
@pytest.mark.parametrize(("actions", "lowest"), [("unbounded", 0), ("largest", -3)])
def test_a_gaussian_policy_takes_unbounded_actions_at_their_own_scale(script, actions, lowest):
    taken = actions_taken(script, actions)
    assert taken[:, 0].std() == pytest.approx(1, abs=0.2)
    assert taken[:, -1].min() == pytest.approx(lowest, abs=0.8)


@scripts_where(lambda script: script.has("autotune") and script.continuous, quick=["sac_continuous_action"])
def test_the_temperature_does_not_depend_on_the_size_of_the_actions(script):
    runs = [script.train(SHAPES, {"actions": size}, run_dir=size, total_timesteps=400) for size in ["narrow", "unit"]]
    narrow, unit = [logged(run, "losses/alpha") for run in runs]
    assert narrow == pytest.approx(unit, rel=0.01)  # it moves by 6%, and CrossQ magnifies rounding
    assert unit[-1] < unit[0] < 0.2


@every_script_but_quickly("ppo", "dqn", "ppo_continuous_action_sde", "ppo_lstm", "mappo_pettingzoo")
def test_a_loosely_written_environment_repeats_and_resumes(script, capsys):
    task = script.loose_task
    steady = script.hasty | script.only_known(anneal_lr=False, exploration_fraction=0, prioritized_replay_beta=1)
    if script.has("num_levels"):  # levels are scored where a run ends, so the whole run must do that there too
        steady |= {"eval_frequency": 256} | script.only_known(n_iteration=3)
    whole = script.train(*task, total_timesteps=512, run_dir="whole", **steady)
    script.train(*task, **steady)
    extended = script.train(*task, total_timesteps=512, resume=True, **steady)
    assert "episodes restart" not in capsys.readouterr().out
    assert script.many_agents or script.offline or set(logged(whole, "charts/episodic_length")) == {7}
    assert first_difference(whole, extended) is None

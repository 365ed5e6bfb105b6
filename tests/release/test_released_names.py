"""Each released script keeps its flags and defaults, the names and shapes of its weights, and what users import."""

import importlib
import inspect
from contextlib import closing

import numpy as np
import pytest
import torch

from cleanrl.tools.check import tasks
from cleanrl.tools.check.trials import task_form
from released import release_root, released_script

# Functions of tensors and numbers, and those that the release's manual names. Updates that take its Adam may change.
KEPT_FUNCTIONS = {
    "clipped_policy_loss",
    "convolved_size",
    "critic_loss",
    "epsilon_at",
    "evaluate",
    "expected_soft_value",
    "find_shares",
    "gae",
    "goal_steps",
    "into_sequences",
    "lambda_returns",
    "layer_norm_network",
    "make_envs",
    "move_towards",
    "noise_std",
    "perturb",
    "project_distribution",
    "quantile_huber_loss",
    "relu_network",
    "rows_played",
    "scale_pixels",
    "score_levels",
    "smooth_actions",
    "soft_value",
    "spread",
    "squashed_gaussian",
    "tanh_network",
    "td_target",
    "train",
    "truncate",
    "unroll",
    "unscale",
}
NAMES = sorted(path.stem for path in (release_root() / "cleanrl").glob("[a-z]*.py"))
every_released_script = pytest.mark.parametrize("name", NAMES)


def todays_script(name):
    return importlib.import_module(f"cleanrl.{name}")


def parameters(function):
    return [(parameter.name, parameter.default) for parameter in inspect.signature(function).parameters.values()]


def weight_shapes(script, settings):
    args = script.Args(**settings)
    with closing(script.make_envs(args, evaluation=True)) as envs:
        return {key: tuple(tensor.shape) for key, tensor in script.Agent(args, envs).state_dict().items()}


def test_the_release_is_all_there():
    assert len(NAMES) == 32
    assert not KEPT_FUNCTIONS.difference(*(vars(released_script(name)) for name in NAMES))


@every_released_script
def test_every_flag_keeps_its_default(name):
    released, today = vars(released_script(name).Args()), vars(todays_script(name).Args())
    assert {flag: today.get(flag, "missing") for flag in released} == released


@every_released_script
def test_the_weights_keep_their_names_and_shapes(name):
    form = task_form(released_script(name))
    settings = form.pose(tasks.env_id(tasks.Walk), {"continuous": form.continuous})
    assert weight_shapes(todays_script(name), settings) == weight_shapes(released_script(name), settings)


@every_released_script
def test_the_mathematics_keep_their_signatures(name):
    released, today = released_script(name), todays_script(name)
    for function in sorted(KEPT_FUNCTIONS & vars(released).keys()):
        old, new = parameters(getattr(released, function)), parameters(getattr(today, function))
        assert new[: len(old)] == old, function
        assert all(default is not inspect.Parameter.empty for _, default in new[len(old) :]), function


@every_released_script
def test_the_helpers_that_the_manual_offered_can_be_imported(name):
    for helper in ["Adam", "on_arrays", "require", "true_next_obs"]:
        assert callable(getattr(todays_script(name), helper))


def test_those_helpers_still_do_their_work(seed_torch):
    from cleanrl.ppo import Adam, on_arrays, require

    layer, obs = torch.nn.Linear(2, 1), np.ones((1, 2), np.float32)
    before = layer(torch.as_tensor(obs))
    Adam(layer.parameters(), 0.1).minimize(before.sum())
    # Adam's first step moves each of the three weights by the learning rate.
    assert on_arrays(layer)(obs).item() == pytest.approx(before.item() - 0.3, abs=1e-4)
    require(True, "unseen")
    with pytest.raises(Exception, match="too small"):
        require(False, "too small")

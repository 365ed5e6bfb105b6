"""Random Network Distillation: what is paid for novelty, how that is learned from, and that it finds a rare reward."""

import copy
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from catalog import BY_NAME, checkpoint, logged, result, spy_on
from cleanrl import ppo_rnd_envpool
from cleanrl.ppo_rnd_envpool import Args, Batch, Curiosity, Moments, gae
from cleanrl.tools.check.trials import first_difference
from envpool_tasks import CombinationLock, NumberedSteps

RND = BY_NAME["ppo_rnd_envpool"]
TWO_ROLLOUTS = {"num_envs": 2, "num_steps": 8, "total_timesteps": 32, "num_minibatches": 1, "update_epochs": 1}
TWO_ROLLOUTS |= {"num_iterations_obs_norm_init": 0}  # so that episodes start with the first rollout


@pytest.fixture
def curiosity():
    torch.manual_seed(0)
    return Curiosity((36, 36), Args(num_envs=2, int_gamma=0.5))


@pytest.fixture
def frames():
    return torch.randint(256, (16, 36, 36), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_intrinsic_returns_are_discounted_along_time_and_go_on_into_the_next_rollout(curiosity):
    errors = tensor([[1.0, 8.0], [2.0, 0.0], [4.0, 1.0]])
    returns = [[1, 8], [2.5, 4], [5.25, 3]]
    assert_close(curiosity.scale(errors), errors / np.std(returns))

    returns += [[3.625, 9.5], [3.8125, 4.75], [5.90625, 3.375]]
    assert_close(curiosity.scale(errors), errors / np.std(returns))


def test_both_networks_see_each_pixel_standardised_and_clipped_to_five(curiosity):
    curiosity.frame_statistics.update(tensor([90.0, 110.0]).view(2, 1, 1).expand(2, 36, 36))
    frames = tensor([0, 80, 130, 255], dtype=torch.uint8).view(4, 1, 1).expand(4, 36, 36)
    inputs = tensor([-5.0, -2.0, 3.0, 5.0]).view(4, 1, 1, 1).expand(4, 1, 36, 36)
    assert_close(curiosity(frames), (curiosity.predictor(inputs) - curiosity.target(inputs)).square().mean(1))


def test_novelty_falls_for_the_frames_that_were_learned_and_stays_for_others(curiosity, frames):
    curiosity.frame_statistics.update(frames.float())
    optimizer = torch.optim.Adam(curiosity.predictor.parameters(), 1e-3)
    before = curiosity(frames).detach()
    for _ in range(30):
        optimizer.zero_grad()
        curiosity(frames[:4]).mean().backward()
        torch.nn.utils.clip_grad_norm_(curiosity.predictor.parameters(), 0.5)
        optimizer.step()
    after = curiosity(frames).detach()
    assert (after[:4] < before[:4] / 10).all()
    assert after[4:].min() > 5 * after[:4].max()


def test_training_moves_all_of_the_predictor_and_none_of_the_target(monkeypatch):
    initial, measure = {}, ppo_rnd_envpool.measure_frames

    def look_and_measure(envs, obs, curiosity, *rest):
        initial.update(copy.deepcopy(curiosity.state_dict()))
        return measure(envs, obs, curiosity, *rest)

    monkeypatch.setattr(ppo_rnd_envpool, "measure_frames", look_and_measure)
    judged = spy_on(monkeypatch, Curiosity, "forward")
    settings = {"num_minibatches": 2, "update_epochs": 2, "update_proportion": 0.25, "num_iterations_obs_norm_init": 3}
    run = RND.train(**TWO_ROLLOUTS | settings | {"num_envs": 4, "num_steps": 4}, anneal_lr=True, learning_rate=0.004)

    final = checkpoint(run)["pieces"]["curiosity"]
    unchanged = {name for name in final if torch.equal(final[name], initial[name])}
    assert unchanged
    assert unchanged == {name for name in final if name.startswith("target.")}
    # Each step's frames are judged, and then the predictor learns from a quarter of each minibatch of 8.
    assert [len(frames) for _, frames in judged] == 2 * ([4] * 4 + [2] * 4)
    assert checkpoint(run)["pieces"]["predictor_optimizer"]["param_groups"][0]["lr"] == 0.002
    # The random play at the start is measured, but not counted as steps of the run.
    assert final["frame_statistics.count"] == (3 + 2) * 16
    assert result(run)["global_step"] == 32


def test_a_run_that_is_stopped_while_it_measures_the_frames_resumes_bit_for_bit(monkeypatch):
    settings = TWO_ROLLOUTS | {"total_timesteps": 16, "num_iterations_obs_norm_init": 1, "resume": True}
    whole, update = RND.train(**settings, run_dir="whole"), Moments.update

    def stopping(moments, samples):
        update(moments, samples)
        if moments.count == 6:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Moments, "update", stopping)
        assert RND.main(**settings) == 128 + signal.SIGTERM
    assert checkpoint(Path("run"))["pieces"]["curiosity"]["frame_statistics.count"] == 6
    resumed = RND.train(**settings)
    assert first_difference(whole, resumed) is None
    assert_close(checkpoint(whole)["pieces"]["curiosity"], checkpoint(resumed)["pieces"]["curiosity"], rtol=0, atol=0)


def test_curiosity_outlives_an_episode_and_the_games_reward_does_not(monkeypatch):
    monkeypatch.setattr(NumberedSteps, "instances", 0)
    monkeypatch.setattr(torch.optim.Adam, "step", lambda *_: None)
    estimates, batches = spy_on(monkeypatch, ppo_rnd_envpool, "gae"), spy_on(monkeypatch, ppo_rnd_envpool, "Batch")
    scaled = spy_on(monkeypatch, Curiosity, "scale")
    run = RND.train(NumberedSteps, **TWO_ROLLOUTS, gamma=0.9, int_gamma=0.5, ext_coef=2, int_coef=3)
    extrinsic, intrinsic, _, next_intrinsic = estimates
    counts = torch.arange(8).unsqueeze(1) % tensor([5, 3])

    rewards, _, _, terminated, truncated, gamma, _ = extrinsic
    assert (rewards == 1).all()
    assert gamma == 0.9
    assert torch.equal(terminated, counts == tensor([-1, 2]))
    assert torch.equal(truncated, counts == tensor([4, -1]))

    bonuses, values, next_values, terminated, truncated, gamma, _ = intrinsic
    assert gamma == 0.5
    assert not (terminated | truncated).any()
    # After an ending comes the next episode's first state, and after the last row the next rollout's first.
    assert_close(next_values, torch.cat([values[1:], next_intrinsic[1][:1]]))

    errors = torch.cat([errors for _, errors in scaled])
    returns = torch.stack([sum(0.5 ** (end - step) * errors[step] for step in range(end + 1)) for end in range(16)])
    assert_close(bonuses, errors[:8] / returns[:8].std(correction=0))
    assert_close(checkpoint(run)["pieces"]["curiosity"]["running_return"], returns[-1])

    batch, advantages = Batch(*batches[0]), [gae(*extrinsic).flatten(), gae(*intrinsic).flatten()]
    assert_close(batch.advantages, 2 * advantages[0] + 3 * advantages[1])
    assert_close(batch.returns[:, 0], advantages[0] + extrinsic[1].flatten())
    assert_close(batch.returns[:, 1], advantages[1] + values.flatten())


def test_the_bonus_is_for_the_newest_frame_that_an_action_led_to(monkeypatch):
    monkeypatch.setattr(NumberedSteps, "instances", 0)
    judged, batches = spy_on(monkeypatch, Curiosity, "forward"), spy_on(monkeypatch, ppo_rnd_envpool, "Batch")
    RND.train(NumberedSteps, **TWO_ROLLOUTS | {"total_timesteps": 16}, frame_stack=2)
    by_count = Batch(*batches[0]).obs.unflatten(0, (8, 2))[:5, 0, -1]
    three_step_episodes = torch.stack([frames[1] for _, frames in judged[:8]])
    assert torch.equal(three_step_episodes, by_count[[1, 2, 3, 1, 2, 3, 1, 2]])


def test_the_games_are_set_up_as_in_the_paper():
    config = ppo_rnd_envpool.make_envs(Args()).pool.config
    assert config["repeat_action_probability"] == 0.25
    assert config["max_episode_steps"] * config["frame_skip"] == 18_000
    assert config["noop_max"] == 1  # EnvPool draws a number below it
    assert config["reward_clip"]
    assert not config["episodic_life"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize(("int_coef", "best_return"), [(1, 1), (0, 0)])
def test_only_curiosity_opens_a_combination_lock(int_coef, best_return, seed):
    settings = {"num_envs": 16, "num_steps": 16, "num_minibatches": 2, "total_timesteps": 5120, "int_gamma": 0.9}
    run = RND.train(CombinationLock, **settings, seed=seed, int_coef=int_coef, eval_frequency=256, stop_return=1)
    assert max(logged(run, "eval/mean_return")) == best_return

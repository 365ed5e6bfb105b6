"""The PettingZoo scripts: MAPPO, and PPO by self-play."""

import importlib.util
import signal
import sys
from pathlib import Path

import numpy as np
import pettingzoo
import pytest
import torch
from torch.testing import assert_close

from catalog import BY_NAME, case, checkpoint, logged, result, scripts_where, spy_on
from cleanrl.tools.check.trials import as_flags, first_difference, quick_settings
from cleanrl.tools.run_folder import open_run
from team_tasks import Cast, Masked, Motley, Seats, Secret, Signals, TeamTask

MAPPO, SELF_PLAY = BY_NAME["mappo_pettingzoo"], BY_NAME["ppo_pettingzoo_ma_atari"]
both_scripts = scripts_where(lambda script: script in (MAPPO, SELF_PLAY))


@pytest.fixture(autouse=True)
def with_no_actions_seen():
    TeamTask.seen.clear()


def main(script, env_id, kwargs=None, **settings):
    """Unlike `Script.main`, this takes a parallel environment as it is."""
    short = {"num_envs": 2, "num_steps": 16, "total_timesteps": 64, "num_minibatches": 2, "update_epochs": 2}
    task = {"env_id": env_id, "env_kwargs": kwargs or {}, "run_dir": "run"}
    return script.module.main(as_flags(quick_settings(script.module) | short | task | settings))


def train(script, *env_and_kwargs, **settings):
    assert main(script, *env_and_kwargs, **settings) == 0
    return Path(settings.get("run_dir", "run"))


def make_envs(script, env_id, kwargs=None, **settings):
    return script.module.make_envs(script.module.Args(env_id=env_id, env_kwargs=kwargs or {}, **settings))


def as_tensors(obs):
    return {key: torch.as_tensor(part) for key, part in obs.items()}


# ---- Agents that come and go -----------------------------------------------------------------------------------------

GAMMA, LAMBDA = 0.9, 0.5


def batches_of_the_cast(script, monkeypatch, rollouts, **settings):
    """Play two episodes a rollout in each of two environments, with a critic whose output is the code that it sees."""
    module, value = script.module, script.module.Agent.value
    monkeypatch.setattr(module.Agent, "value", lambda agent, inputs: inputs[..., 0] + 0 * value(agent, inputs))
    if script is SELF_PLAY:
        monkeypatch.setattr(module.NatureCNN, "forward", lambda _, images: images[:, 0, 0, :1].float().expand(-1, 512))
    calls = spy_on(monkeypatch, module, "minibatches")
    num_envs = 2 * len(Cast.PARTS) if script is SELF_PLAY else 2
    settings |= {"num_envs": num_envs, "num_steps": 12, "total_timesteps": rollouts * 12 * num_envs, "update_epochs": 1}
    kwargs = {"pixels": True} if script is SELF_PLAY else {}
    train(script, Cast.id, kwargs, gamma=GAMMA, gae_lambda=LAMBDA, **script.only_known(norm_obs=False), **settings)
    return [batch for batch, *_ in calls]


def lambda_returns(value):
    """The critic's target for each code that is acted on, given the value of a code."""
    targets = {}
    for name, (start, end, ending) in Cast.PARTS.items():
        future = value(Cast.code(name, end)) if ending == "truncated" else 0
        for time in reversed(range(start, end)):
            code = Cast.code(name, time)
            targets[code] = Cast.reward(name, time) + GAMMA * future
            future = LAMBDA * targets[code] + (1 - LAMBDA) * value(code)
    return targets


@both_scripts
def test_agents_that_leave_or_join_are_bootstrapped_rightly_and_absent_ones_teach_nothing(script, monkeypatch):
    (batch,) = batches_of_the_cast(script, monkeypatch, rollouts=1, **script.only_known(norm_value=False))
    codes, targets = batch.values.int().tolist(), lambda_returns(lambda code: code)
    assert set(codes) == set(targets)
    assert batch.returns.tolist() == pytest.approx([targets[code] for code in codes], abs=1e-4)
    assert batch.advantages.tolist() == pytest.approx([targets[code] - code for code in codes], abs=1e-4)
    # The places of the absent are filled evenly: each of the 4 episodes' 23 steps comes 2 or 3 times in 192 rows.
    assert len(codes) == 192
    assert all(8 <= codes.count(code) <= 12 for code in targets)
    mean_return = sum(Cast.reward(name, time) for name, part in Cast.PARTS.items() for time in range(*part[:2])) / 8
    assert logged(Path("run"), "charts/episodic_return") == pytest.approx([mean_return] * 4)
    assert logged(Path("run"), "charts/episodic_length") == [6] * 4


def test_the_critic_learns_standardised_returns_and_advantages_stay_in_units_of_reward(monkeypatch):
    history, mean, spread = [], 0, 1
    for batch in batches_of_the_cast(MAPPO, monkeypatch, rollouts=2):
        codes, targets = batch.values.int().tolist(), lambda_returns(np.polynomial.Polynomial([mean, spread]))
        advantages = [targets[code] - (mean + spread * code) for code in codes]
        assert batch.advantages.tolist() == pytest.approx(advantages, abs=1e-2)
        history += targets.values()
        mean, spread = np.mean(history), np.std(history)
        assert batch.returns.tolist() == pytest.approx([(targets[code] - mean) / spread for code in codes], abs=1e-4)
    agent, _ = MAPPO.load(Path("run"))
    assert agent.own_statistics.mean.item() == pytest.approx(np.mean(list(targets)))  # of those who played


@both_scripts
def test_rewards_reach_their_agents_when_only_some_environments_end(script):
    envs = make_envs(script, *script.form.pose("probes:Lottery-v0", {}).values(), num_envs=8)
    envs.reset(seed=0)
    lengths, returns, mixed_steps = np.zeros((envs.num_envs, 2)), np.zeros((envs.num_envs, 2)), 0
    for _ in range(101):
        *_, terminated, _, info = envs.step(np.zeros((envs.num_envs, 2), int))
        rewards, _, _, played = script.module.per_agent(info)
        lengths, returns = lengths + played, returns + rewards
        mixed_steps += 0 < terminated.sum() < envs.num_envs
        for index in np.flatnonzero(terminated):
            assert set(lengths[index]) <= {1, 100}
            assert returns[index].tolist() == lengths[index].tolist() == info["final_info"]["returns"][index].tolist()
            lengths[index] = returns[index] = 0
    assert mixed_steps


# ---- MAPPO's spaces --------------------------------------------------------------------------------------------------


def test_agents_of_different_sizes_try_all_their_own_actions_and_no_others():
    train(
        MAPPO, Motley.id, {"observations": ["discrete", "nested", "image"], "actions": ["five", "discrete", "single"]}
    )
    tried = {name: {actions[name] for actions in TeamTask.seen} for name in ["five", "discrete", "single"]}
    assert tried == {"five": {10, 11, 12, 13, 14}, "discrete": {-1, 0, 1}, "single": {0}}


def test_box_actions_reach_their_bounds_and_never_pass_them():
    names = ["uneven", "float64", "matrix", "narrow", "unbounded", "largest"]
    train(MAPPO, Motley.id, {"observations": ["tuple", "scalar", "float64"] * 2, "actions": names})
    tried = {name: np.array([actions[name] for actions in TeamTask.seen]) for name in names}
    assert (tried["uneven"].min(0).tolist(), tried["uneven"].max(0).tolist()) == ([-1, 10], [1, 20])
    assert (tried["float64"].min(), tried["float64"].max()) == (0.7, 1.1)
    assert 1 < np.abs(tried["largest"]).max() < 10  # bounds that stand for infinity stretch nothing


def test_padding_adds_nothing_to_a_gaussians_log_probability_or_entropy():
    envs = make_envs(MAPPO, Motley.id, {"observations": ["scalar"] * 2, "actions": ["narrow", "matrix"]}, num_envs=1)
    agent = MAPPO.module.Agent(MAPPO.module.Args(), envs)
    agent.log_std.data = torch.linspace(-1, 1, 6)
    view, actions = agent.view(as_tensors(envs.reset(seed=0)[0]))[0], torch.linspace(-2, 2, 12).reshape(2, 6)
    log_probs, entropies = agent.log_prob_and_entropy(view, actions)
    for row, size in enumerate([1, 6]):
        gaussian = torch.distributions.Normal(agent.policy(view)[row, :size], agent.log_std[:size].exp())
        assert_close(log_probs[row], gaussian.log_prob(actions[row, :size]).sum())
        assert_close(entropies[row], gaussian.entropy().sum())


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("place", ["observation", "info"])
def test_action_masks_hold_in_training_and_evaluation(place, count):
    run = train(MAPPO, Masked.id, {"place": place, "count": count}, learning_rate=1e-6)
    assert logged(run, "losses/entropy") == pytest.approx([np.log(count)] * 2, abs=1e-3)


def test_the_first_ratio_is_one_while_statistics_move():
    run = train(MAPPO, "simple_spread_v4", num_minibatches=1, update_epochs=1, total_timesteps=96)
    assert logged(run, "losses/old_approx_kl") == pytest.approx([0] * 3, abs=1e-6)


# ---- MAPPO's critic --------------------------------------------------------------------------------------------------


def test_the_critic_sees_the_state_and_the_actor_does_not():
    run = train(MAPPO, Secret.id, total_timesteps=640, update_epochs=4)
    agent, _ = MAPPO.load(run)
    states = torch.tensor([[0.0] * 3, [1.0] * 3])
    view = agent.view({"own": torch.zeros(2, 2, 1), "legal": torch.ones(2, 2, 2), "state": states})
    values = MAPPO.module.unscale(agent.value(view), agent.return_statistics)
    assert_close(values, torch.tensor([[100.0, 100], [300, 300]]), rtol=0, atol=15)
    assert torch.equal(*agent.policy(view))


def test_a_state_is_used_even_if_its_space_is_not_declared():
    obs, _ = make_envs(MAPPO, Secret.id, {"has_state_space": False}, num_envs=8).reset(seed=0)
    assert set(map(tuple, obs["state"].tolist())) == {(0, 0, 0), (1, 1, 1)}


def test_without_a_state_the_critic_sees_all_observations_and_each_actor_only_its_own():
    envs = make_envs(MAPPO, Cast.id, num_envs=1)
    obs, _ = envs.reset(seed=0)
    assert obs["state"].tolist() == [[10, 20, 30, 40, 50, 60, 0, 0]]
    agent = MAPPO.module.Agent(MAPPO.module.Args(norm_obs=False), envs)
    before = as_tensors(obs | {"own": obs["own"] / 100, "state": obs["state"] / 100})
    after = {key: part.clone() for key, part in before.items()}
    after["own"][0, 0, 0] = after["state"][0, 0] = 1
    before, after = agent.view(before)[0], agent.view(after)[0]
    assert (agent.policy(before) != agent.policy(after)).any(-1).tolist() == [True] + [False] * 7
    assert (agent.value(before) != agent.value(after)).all()


@pytest.mark.parametrize("seed", [case(seed, is_quick=seed == 1) for seed in range(1, 4)])
def test_a_speaker_and_a_listener_agree_on_a_code(seed):
    settings = {"num_envs": 8, "total_timesteps": 3072, "update_epochs": 4, "eval_episodes": 20}
    assert result(train(MAPPO, Signals.id, seed=seed, **settings))["eval_returns"] == [1] * 20


# ---- Self-play -------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("players", [2, 4])
def test_each_player_sees_the_screen_and_its_own_seats_plane(players):
    envs = make_envs(SELF_PLAY, Seats.id, {"players": players}, num_envs=8, frame_stack=3)
    obs, _ = envs.reset(seed=0)
    assert (obs.shape, obs.dtype) == ((8 // players, players, 3 + players, 36, 36), np.uint8)
    assert (obs[:, :, :3] == 0).all()
    assert (obs[:, :, 3:] == 255 * np.eye(players)[..., None, None]).all()


@pytest.mark.parametrize("players", [2, 4])
def test_each_player_is_logged_and_counts_as_a_step(players):
    run = train(SELF_PLAY, Seats.id, {"players": players, "length": 4}, num_envs=players, num_steps=8, update_epochs=1)
    games = [TeamTask.seen[start : start + 4] for start in range(0, 64 // players, 4)]
    scores = [[sum((seat + 1) * (step[seat] == seat) for step in game) for game in games] for seat in range(players)]
    for seat in range(players):
        assert logged(run, f"charts/episodic_return-player{seat}") == scores[seat]  # not clipped
        assert logged(run, f"charts/episodic_length-player{seat}") == [4] * len(games)
    assert logged(run, "charts/episodic_return") == np.mean(scores, axis=0).tolist()
    ends = [row["global_step"] for row in open_run(run).metrics("charts/episodic_return-player0")]
    assert ends == list(range(4 * players, 65, 4 * players))
    assert result(run)["global_step"] == 64


class KnowsItsSeat(torch.nn.Module):
    def act(self, obs, state):
        return obs[:, :, 1:, 0, 0].argmax(-1), state


@pytest.mark.parametrize("players", [2, 4])
def test_evaluation_seats_the_agent_anywhere_among_random_players(players):
    args = SELF_PLAY.module.Args(env_id=Seats.id, env_kwargs={"players": players, "length": 40}, frame_stack=1)
    returns = SELF_PLAY.module.evaluate(KnowsItsSeat(), args, 16)
    assert set(returns) == {40 * (seat + 1) for seat in range(players)}
    for game, score in enumerate(returns):
        for seat in range(players):
            tried = {step[seat] for step in TeamTask.seen[40 * game : 40 * (game + 1)]}
            assert tried == ({seat} if score == 40 * (seat + 1) else set(range(players)))
    assert SELF_PLAY.module.evaluate(KnowsItsSeat(), args, 4) == returns[:4]


@pytest.mark.parametrize("players", [2, 4])
def test_a_final_evaluation_gives_the_agent_each_seat_equally_often(players):
    """Seats differ in many games, so a score from mostly one of them misleads."""
    args = SELF_PLAY.module.Args(env_id=Seats.id, env_kwargs={"players": players}, frame_stack=1)
    returns = SELF_PLAY.module.evaluate(KnowsItsSeat(), args, 8)
    assert [returns.count(seat + 1) for seat in range(players)] == [8 // players] * players


def test_one_network_learns_a_move_for_each_seat():
    run = train(SELF_PLAY, Seats.id, num_envs=4, total_timesteps=256)
    agent, args = SELF_PLAY.load(run)
    obs, _ = SELF_PLAY.module.make_envs(args, evaluation=True).reset(seed=0)
    assert agent.act(obs)[0].tolist() == [[0, 1]]


def test_a_real_step_is_four_frames_and_shows_the_brighter_of_the_last_two():
    envs = make_envs(SELF_PLAY, "pong_v3", {"max_cycles": 82}, num_envs=2, frame_stack=2)
    obs, _ = envs.reset(seed=0)
    game, screens = envs.envs[0].unwrapped.env, []

    def step_and_keep_the_screen(actions, step=game.step):
        outcome = step(actions)
        screens.append(outcome[0]["first_0"])
        return outcome

    game.step = step_and_keep_the_screen
    for count in range(1, 21):
        earlier = obs
        obs, *_ = envs.step(np.array([[2, 3]]))
        assert len(screens) == 4 * count
        assert (obs[0, :, 1] == SELF_PLAY.module.grey_frame(np.maximum(*screens[-2:]), (84, 84))).all()
        assert (obs[0, :, 0] == earlier[0, :, 1]).all()
    *_, terminated, truncated, info = envs.step(np.array([[2, 3]]))
    assert (terminated.item(), truncated.item()) == (False, True)
    assert info["final_info"]["lengths"].tolist() == [[82, 82]]


# ---- Real environments -----------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("env_id", "kwargs", "sizes"),
    [
        ("mpe/simple_spread-v4", {"N": 2}, (2, 5)),
        ("simple_speaker_listener_v4", {}, (2, 5)),
        ("simple_speaker_listener_v4", {"continuous_actions": True}, (2, 5)),
        ("simple_spread_v4", {"continuous_actions": True}, (3, 5)),
        ("rps_v2", {}, (2, 3)),
        ("knights_archers_zombies_v11", {}, (4, 6)),
        case("multiwalker_v10", {}, (3, 4), is_quick=False),
        case("pursuit_v6", {}, (8, 5), is_quick=False),
        case("simple_world_comm_v3", {}, (6, 20), is_quick=False),
    ],
    ids=str,
)
def test_mappo_on_real_tasks(env_id, kwargs, sizes):
    run = train(MAPPO, env_id, kwargs | {"max_cycles": 8}, eval_frequency=32)
    assert logged(run, "charts/episodic_length") == [8] * 8
    agent, args = MAPPO.load(run)
    assert (agent.num_agents, agent.action_size) == sizes
    assert MAPPO.module.evaluate(agent, args, 1) == result(run)["eval_returns"]


@pytest.mark.slow
def test_self_play_on_a_real_game_of_four():
    run = train(SELF_PLAY, "warlords_v3", {"max_cycles": 40}, num_envs=4, update_epochs=1)
    assert [logged(run, f"charts/episodic_length-player{seat}") for seat in range(4)] == [[40]] * 4


@pytest.mark.slow
@pytest.mark.parametrize("env_id", [name for name in pettingzoo.parallel_registry if name.startswith("atari/")])
def test_every_atari_game_takes_steps(env_id):
    envs = make_envs(SELF_PLAY, env_id, {"max_cycles": 20}, num_envs=4)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    truncations = [envs.step(envs.action_space.sample())[3].all() for _ in range(5)]
    assert truncations == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("script", "env_id", "kwargs"),
    [
        (MAPPO, "simple_spread_v4", {"max_cycles": 7}),
        case(MAPPO, "simple_spread_v4", {"max_cycles": 7, "continuous_actions": True}, is_quick=False),
        case(MAPPO, Cast.id, {}, is_quick=False),
        (SELF_PLAY, "pong_v3", {"max_cycles": 50}),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_a_stopped_run_resumes_exactly(script, env_id, kwargs, monkeypatch, capsys):
    settings = {"num_steps": 8, "total_timesteps": 48, "update_epochs": 1, "resume": True}
    whole, log = train(script, env_id, kwargs, run_dir="whole", **settings), script.module.Run.log

    def log_and_stop(run, metrics):
        log(run, metrics)
        if run.global_step == 32:  # in the middle of an episode that is not the first
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(script.module.Run, "log", log_and_stop)
    assert main(script, env_id, kwargs, **settings) == 128 + signal.SIGTERM
    assert checkpoint(Path("run"))["global_step"] == 32
    assert first_difference(whole, train(script, env_id, kwargs, **settings)) is None
    assert "episodes restart" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "env_id", "kwargs", "num_envs"),
    [(MAPPO, "simple_speaker_listener_v4", {"max_cycles": 7}, 2), (SELF_PLAY, Cast.id, {"pixels": True}, 8)],
    ids=["mappo", "self_play"],
)
def test_async_envs_change_nothing(script, env_id, kwargs, num_envs):
    settings = {"num_envs": num_envs, "total_timesteps": 32 * num_envs}
    serial = train(script, env_id, kwargs, run_dir="serial", **settings)
    assert first_difference(serial, train(script, env_id, kwargs, async_envs=True, **settings)) is None


# ---- Bad input -------------------------------------------------------------------------------------------------------


def assert_refused(status, capsys, *phrases):
    assert status == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert all(phrase in line for phrase in phrases), line
    assert not Path("run").exists()


def hide(monkeypatch, module):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != module and find_spec(name, *rest))
    monkeypatch.delitem(sys.modules, module, raising=False)


@both_scripts
@pytest.mark.parametrize(
    ("env_id", "kwargs", "phrases"),
    [
        ("pong_v2", {}, ["--env-id pong_v2", "did you mean pong_v3?"]),
        ("simple_spread", {}, ["--env-id simple_spread", "did you mean simple_spread_v4?"]),
        ("CartPole-v1", {}, ["--env-id CartPole-v1", "PettingZoo"]),
        ("nowhere:Task-v0", {}, ["--env-id nowhere:Task-v0", "no module nowhere"]),
        ("team_tasks:Uninstalled-v0", {}, ["--env-id", "a_package_that_is_missing"]),
        ("pong_v3", {"max_episode_steps": 5}, ["--env-kwargs", "'max_episode_steps'"]),
        ("simple_spread_v4", {"agents": 5}, ["--env-kwargs", "'agents'"]),
    ],
    ids=str,
)
def test_bad_ids_and_kwargs_are_refused(script, env_id, kwargs, phrases, capsys):
    assert_refused(main(script, env_id, kwargs), capsys, *phrases)


@pytest.mark.parametrize(
    ("script", "env_id", "kwargs", "phrase"),
    [
        (SELF_PLAY, "simple_spread_v4", {"N": 2}, "use mappo_pettingzoo.py"),
        (SELF_PLAY, Seats.id, {"players": 4}, "--num-envs 2 counts players; make it a multiple of 4"),
        (MAPPO, Motley.id, {"observations": ["scalar"] * 2, "actions": ["discrete", "unit"]}, "all Box"),
        (MAPPO, Motley.id, {"observations": ["scalar"], "actions": ["integers"]}, "all Box"),
        (MAPPO, Motley.id, {"observations": ["text"], "actions": ["discrete"]}, "no fixed size"),
        (MAPPO, Masked.id, {"place": "info", "count": 0}, "no legal action"),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_tasks_that_a_script_cannot_take_are_refused(script, env_id, kwargs, phrase, capsys):
    assert_refused(main(script, env_id, kwargs), capsys, phrase)


def test_self_play_names_mappo_for_a_task_of_vectors_whatever_the_number_of_agents(capsys):
    assert_refused(main(SELF_PLAY, "simple_spread_v4", num_envs=16, total_timesteps=256), capsys, "mappo_pettingzoo.py")


@pytest.mark.parametrize(
    ("module", "package"),
    [
        ("pettingzoo", "'pettingzoo>=1.28'"),
        ("multi_agent_ale_py", "multi-agent-ale-py"),
        ("ale_py", "ale-py"),
        ("cv2", "opencv-python-headless"),
    ],
)
def test_a_missing_package_is_named(module, package, monkeypatch, capsys):
    hide(monkeypatch, module)
    assert_refused(main(SELF_PLAY, "pong_v3"), capsys, f"pip install {package}")


def test_without_mpe2_a_particle_task_names_it(monkeypatch, capsys):
    hide(monkeypatch, "mpe2")
    others = {name: spec for name, spec in pettingzoo.parallel_registry.items() if spec.namespace != "mpe"}
    monkeypatch.setattr(pettingzoo, "parallel_registry", others)
    assert_refused(main(MAPPO, "simple_spread_v4"), capsys, "pip install mpe2")


def test_without_mpe2_a_misspelt_game_still_gets_its_suggestion(monkeypatch, capsys):
    """Self-play's docstring does not install mpe2."""
    hide(monkeypatch, "mpe2")
    assert_refused(main(SELF_PLAY, "pong_v2"), capsys, "did you mean pong_v3?")

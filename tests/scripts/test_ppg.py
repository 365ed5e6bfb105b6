"""Phasic Policy Gradient: what each phase trains, that nothing leaks between them, and that either can be stopped."""

import math
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn, tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.testing import assert_close

from catalog import BY_NAME, checkpoint, logged, needs_compiler, refusal, spy_on
from cleanrl import ppg_procgen
from cleanrl.ppg_procgen import Agent, Args, Batch, joint_loss, ppo_loss
from cleanrl.tools.check.tasks import Walk, env_id
from cleanrl.tools.check.trials import first_difference
from cleanrl.tools.run_folder import open_run

PPG = BY_NAME["ppg_procgen"]
# A rollout is 8 steps and one minibatch. A phase is two rollouts, which make two auxiliary minibatches.
SIZES = {"num_envs": 2, "num_steps": 4, "num_minibatches": 1, "n_iteration": 2, "num_aux_rollouts": 2}
TWO_PHASES = SIZES | {"e_policy": 1, "v_value": 1, "e_auxiliary": 1, "total_timesteps": 32}


@pytest.fixture(autouse=True)
def with_quick_evaluations(monkeypatch):
    monkeypatch.setattr(ppg_procgen, "evaluate", lambda agent, *_, **__: [next(agent.parameters()).sum().item()])


@pytest.fixture
def steps():
    """Every step that an optimizer takes: whose it was, its gradient and rate, and its momentum before and after."""
    steps = []

    def momentum(optimizer):
        weights = optimizer.param_groups[0]["params"]
        return flat(optimizer.state.get(weight, {}).get("exp_avg", torch.zeros_like(weight)) for weight in weights)

    def before(optimizer, *_):
        (group,) = optimizer.param_groups
        # Of the agent's weights, 32 are the trunk's and each head has 2.
        name = {2: "critic", 34: "policy", 38: "auxiliary"}[len(group["params"])]
        gradient = flat(weight.grad for weight in group["params"])
        steps.append(SimpleNamespace(name=name, gradient=gradient, rate=group["lr"], before=momentum(optimizer)))

    def after(optimizer, *_):
        steps[-1].after = momentum(optimizer)

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield steps


def flat(tensors):
    return torch.cat([part.flatten() for part in tensors])


def new_agent():
    torch.manual_seed(0)
    args = Args(**PPG.form.pose(env_id(Walk), {}))
    return Agent(args, ppg_procgen.make_envs(args, evaluation=True))


def images(count):
    return torch.randint(256, (count, 3, 12, 12), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def gradient_by_part(agent, loss):
    agent.zero_grad()
    loss.backward()
    parts = {}
    for name, part in agent.named_children():
        parts[name] = flat(
            torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in part.parameters()
        )
    return SimpleNamespace(**parts)


@pytest.mark.parametrize(
    ("e_policy", "v_value", "rollout"),
    [(1, 1, "pcpc"), (1, 3, "pcpc" + "cc" + "cc"), (2, 1, "pcpc" + "pp")],
)
def test_each_learner_makes_its_own_number_of_passes(e_policy, v_value, rollout, steps):
    settings = {"e_policy": e_policy, "v_value": v_value, "e_auxiliary": 2, "num_minibatches": 2}
    PPG.train(**TWO_PHASES | settings | {"total_timesteps": 24})
    assert "".join(step.name[0] for step in steps) == 2 * rollout + "aaaa" + rollout


def test_no_gradient_or_momentum_is_carried_between_phases(steps, monkeypatch):
    fresh, expected = new_agent(), []
    built = spy_on(monkeypatch, Agent, "__init__")

    def ppo_loss_beside_a_fresh_agent(policy, values, batch, clip, args):
        fresh.load_state_dict(built[0][0].state_dict())
        own_policy, own_values = fresh.policy_and_value(batch.obs)
        ratio = (own_policy.log_prob(batch.actions) - batch.log_probs).exp()
        loss = (
            ppg_procgen.clipped_policy_loss(ratio, batch.advantages, clip) - args.ent_coef * own_policy.entropy().mean()
        )
        gradient = gradient_by_part(fresh, loss)
        expected.append(torch.cat([gradient.trunk, gradient.actor]))
        loss = args.vf_coef * ppg_procgen.critic_loss(own_values, batch.values, batch.returns, clip)
        expected.append(gradient_by_part(fresh, loss).critic)
        return ppo_loss(policy, values, batch, clip, args)

    def joint_loss_beside_a_fresh_agent(agent, *rest):
        fresh.load_state_dict(agent.state_dict())
        expected.append(flat(vars(gradient_by_part(fresh, joint_loss(fresh, *rest)[0])).values()))
        return joint_loss(agent, *rest)

    monkeypatch.setattr(ppg_procgen, "ppo_loss", ppo_loss_beside_a_fresh_agent)
    monkeypatch.setattr(ppg_procgen, "joint_loss", joint_loss_beside_a_fresh_agent)
    PPG.train(**TWO_PHASES, max_grad_norm=0.01)
    assert "".join(step.name[0] for step in steps) == 2 * "pcpcaa"
    # Each optimizer's gradient is clipped by itself.
    clipped = [gradient * (0.01 / gradient.norm()).clamp(max=1) for gradient in expected]
    assert_close([step.gradient for step in steps], clipped, rtol=1e-3, atol=1e-8)

    # Each optimizer starts with no momentum, and finds it as its own last step left it.
    momentum = {}
    for step in steps:
        assert torch.equal(step.before, momentum.get(step.name, torch.zeros_like(step.before)))
        momentum[step.name] = step.after


def test_annealing_spans_the_whole_run_and_reaches_every_optimizer(steps, monkeypatch):
    updates = spy_on(monkeypatch, ppg_procgen, "ppo_loss")
    run = PPG.train(**TWO_PHASES, learning_rate=0.004, clip_coef=0.4, anneal_lr=True, anneal_clip=True)
    falling = [0.004, 0.003, 0.002, 0.001]
    rates = {name: [step.rate for step in steps if step.name == name] for name in ["policy", "critic", "auxiliary"]}
    assert rates["policy"] == rates["critic"] == logged(run, "charts/learning_rate") == pytest.approx(falling)
    assert rates["auxiliary"] == pytest.approx([0.003, 0.003, 0.001, 0.001])
    assert [update[3].item() for update in updates] == pytest.approx([0.4, 0.3, 0.2, 0.1])


def test_the_value_loss_does_not_reach_the_trunk_in_the_policy_phase():
    agent = new_agent()

    def gradient_for(target):
        zeros, log_probs = torch.zeros(2), torch.full([2], math.log(0.5))
        batch = Batch(images(2), tensor([0, 1]), log_probs, zeros, tensor([1.0, -1.0]), zeros + target)
        loss, _ = ppo_loss(*agent.policy_and_value(batch.obs), batch, tensor(0.2), Args(clip_vloss=False))
        return vars(gradient_by_part(agent, loss))

    high, low = gradient_for(5.0), gradient_for(-5.0)
    assert {name for name in high if not torch.equal(high[name], low[name])} == {"critic"}
    assert {name for name in high if high[name].any()} == {"trunk", "actor", "critic"}


def test_the_auxiliary_losses_on_worked_numbers():
    agent = new_agent()
    biases = {
        agent.actor: tensor([0.25, 0.75]).log(),
        agent.critic: tensor([3.0]),
        agent.auxiliary_critic: tensor([1.0]),
    }
    for head, bias in biases.items():
        head.load_state_dict({"weight": torch.zeros_like(head.weight), "bias": bias})
    old_log_probs, returns = tensor([[0.5, 0.5], [0.25, 0.75]]).log(), tensor([0.0, 4.0])
    loss, report = joint_loss(agent, images(2), returns, old_log_probs, 4.0)

    # From the old policy to the new one; the other way round would give 0.0654.
    assert report["losses/aux/kl_loss"].item() == pytest.approx((0.5 * math.log(2) + 0.5 * math.log(2 / 3) + 0) / 2)
    assert report["losses/aux/aux_value_loss"].item() == pytest.approx((1 + 9) / 2 / 2)
    assert report["losses/aux/real_value_loss"].item() == pytest.approx((9 + 1) / 2 / 2)
    gradient = gradient_by_part(agent, loss)
    assert_close(gradient.actor[-2:], 4.0 * tensor([0.25 - 0.5, 0.75 - 0.5]) / 2)  # a head's biases come last
    assert_close(gradient.auxiliary_critic[-1], tensor(1.0 - 2))
    assert_close(gradient.critic[-1], tensor(3.0 - 2))


@pytest.mark.parametrize(("silenced", "trunk_learns"), [("critic", True), ("auxiliary_critic", False)])
def test_values_reach_the_trunk_through_the_auxiliary_critic_alone(silenced, trunk_learns):
    agent = new_agent()
    nn.init.zeros_(getattr(agent, silenced).weight)
    uniform = torch.full([2, 2], math.log(0.5))
    loss, _ = joint_loss(agent, images(2), tensor([1.0, 2.0]), uniform, 0.0)
    assert gradient_by_part(agent, loss).trunk.any() == trunk_learns


def test_each_auxiliary_epoch_covers_its_phase_with_the_policy_as_it_then_was(monkeypatch):
    rollouts, parts, divergences = spy_on(monkeypatch, ppg_procgen, "ppo_loss"), [], []

    def recording(agent, *columns):
        loss, report = joint_loss(agent, *columns)
        parts.append(columns[:3])
        divergences.append(report["losses/aux/kl_loss"].item())
        return loss, report

    def as_set(obs, *columns):
        return sorted(zip(obs.flatten(1).tolist(), *[column.tolist() for column in columns], strict=True))

    monkeypatch.setattr(ppg_procgen, "joint_loss", recording)
    PPG.train(**TWO_PHASES | {"e_auxiliary": 2})
    assert len(parts) == 8
    for phase in range(2):
        batches = [batch for _, _, batch, *_ in rollouts[2 * phase : 2 * phase + 2]]
        played = [torch.cat([batch.obs for batch in batches]), torch.cat([batch.returns for batch in batches])]
        first, second = [
            [torch.cat(column) for column in zip(*parts[start : start + 2], strict=True)]
            for start in (4 * phase, 4 * phase + 2)
        ]
        assert as_set(*first[:2]) == as_set(*played)
        assert as_set(*first) == as_set(*second)
        assert divergences[4 * phase] == pytest.approx(0, abs=1e-7)
        assert divergences[4 * phase + 3] > 1e-7


def test_accumulated_gradients_equal_those_of_a_larger_minibatch(steps):
    settings = TWO_PHASES | {"total_timesteps": 16}
    PPG.train(**settings | {"num_aux_rollouts": 4}, run_dir="large")
    PPG.train(**settings | {"num_aux_rollouts": 1}, n_aux_grad_accum=4, run_dir="accumulated")
    large, accumulated = [step.gradient for step in steps if step.name == "auxiliary"]
    assert large.norm() > 0.01
    assert_close(accumulated, large)


@needs_compiler
@pytest.mark.slow
def test_traced_updates_accumulate_and_spare_the_policy_as_eager_ones_do(steps, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda update, options, **rest: compile(update, backend="aot_eager", **rest))
    settings = TWO_PHASES | {"total_timesteps": 16, "v_value": 2, "num_aux_rollouts": 1, "n_aux_grad_accum": 2}
    for choice in [False, True]:
        PPG.train(**settings, compile=choice, run_dir=str(choice))
    assert "".join(step.name[0] for step in steps) == 2 * "pccpccaa"
    for eager, traced in zip(steps[:8], steps[8:], strict=True):
        assert (traced.gradient - eager.gradient).norm() < 0.01 * eager.gradient.norm()


def test_a_run_that_is_stopped_within_either_phase_resumes_bit_for_bit(monkeypatch, capsys):
    settings = TWO_PHASES | {"e_auxiliary": 2, "anneal_lr": True, "resume": True}
    whole = PPG.train(**settings, run_dir="whole")

    def stop_in(function, calls):
        original, remaining = getattr(ppg_procgen, function), iter(range(calls, 0, -1))

        def stopping(*arguments):
            if next(remaining) == 1:
                signal.raise_signal(signal.SIGTERM)
            return original(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(ppg_procgen, function, stopping)
            assert PPG.main(**settings) == 128 + signal.SIGTERM
        memory = checkpoint(Path("run"))["pieces"]["memory"]
        return len(memory["obs"]), len(memory["steps_left"])

    assert stop_in("ppo_loss", calls=1) == (2, 0)
    assert stop_in("joint_loss", calls=1) == (4, 3)
    assert stop_in("joint_loss", calls=3 + 3) == (4, 1)  # in the last phase, with no steps left to play
    resumed = PPG.train(**settings)
    assert "episodes restart" not in capsys.readouterr().out
    assert first_difference(whole, resumed) is None
    ours, theirs = checkpoint(whole)["pieces"], checkpoint(resumed)["pieces"]
    assert ours.pop("schedule") == theirs.pop("schedule")
    for name in ["critic_optimizer", "policy_optimizer", "auxiliary_optimizer"]:
        assert ours[name].pop("param_groups") == theirs[name].pop("param_groups")
    assert_close(ours, theirs, rtol=0, atol=0)


def test_both_sets_of_levels_are_scored_at_an_evaluation_that_ends_a_policy_phase():
    run = open_run(PPG.train(**TWO_PHASES, eval_frequency=8))
    for tag in ["eval/mean_return", "eval/training_levels_return", "eval/unseen_levels_return"]:
        assert sorted({row["global_step"] for row in run.metrics(tag)}) == [8, 16, 24, 32], tag


def test_a_phase_that_cannot_fit_in_memory_is_refused_at_the_start(capsys):
    line = refusal(PPG, capsys, n_iteration=10**10, total_timesteps=10**13)
    assert "--n-iteration 10000000000 needs" in line
    assert "of memory" in line

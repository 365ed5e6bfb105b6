"""Phasic Policy Gradient: what each phase trains, that nothing leaks between them, and that either can be stopped."""

import math
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

from catalog import BY_NAME, checkpoint, logged, refusal, spy_on
from cleanrl import ppg_procgen
from cleanrl.ppg_procgen import Adam, Agent, Args, Batch, auxiliary_gradient, policy_phase_update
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
def steps(monkeypatch):
    """Every step that an optimizer takes: whose it was, its gradient and rate, and its momentum before and after."""
    steps, step = [], Adam.step

    def recording(self, gradient, max_grad_norm):
        before = self.mean.clone()
        step(self, gradient, max_grad_norm)
        # Of the agent's weights, 32 are the trunk's and each head has 2.
        name = {2: "critic", 34: "policy", 38: "auxiliary"}[len(self.weights)]
        taken = {"gradient": gradient, "rate": self.learning_rate.item()}
        steps.append(SimpleNamespace(name=name, before=before, after=self.mean.clone(), **taken))

    monkeypatch.setattr(Adam, "step", recording)
    return steps


def new_agent():
    torch.manual_seed(0)
    args = Args(**PPG.form.pose(env_id(Walk), {}))
    return Agent(args, ppg_procgen.make_envs(args, evaluation=True))


def images(count):
    return torch.randint(256, (count, 3, 12, 12), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def gradient_by_part(agent, gradient):
    parts = dict(agent.named_children())
    sizes = [sum(weight.numel() for weight in part.parameters()) for part in parts.values()]
    return SimpleNamespace(**dict(zip(parts, gradient.split(sizes), strict=True)))


@pytest.mark.parametrize(
    ("e_policy", "v_value", "rollout"),
    [(1, 1, "pcpc"), (1, 3, "pcpc" + "cc" + "cc"), (2, 1, "pcpc" + "pp")],
)
def test_each_learner_makes_its_own_number_of_passes(e_policy, v_value, rollout, steps):
    settings = {"e_policy": e_policy, "v_value": v_value, "e_auxiliary": 2, "num_minibatches": 2}
    PPG.train(**TWO_PHASES | settings | {"total_timesteps": 24})
    assert "".join(step.name[0] for step in steps) == 2 * rollout + "aaaa" + rollout


def test_no_gradient_or_momentum_is_carried_between_phases(steps, monkeypatch):
    def afresh(agent):
        copy = new_agent()
        copy.load_state_dict(agent.state_dict())
        return copy

    expected = []

    def policy_update_beside_a_fresh_agent(agent, optimizers, batch, clip, *rest):
        fresh = afresh(agent)
        log_probs, entropies = fresh.log_prob_and_entropy(fresh.trunk(batch.obs), batch.actions)
        loss = ppg_procgen.clipped_policy_loss((log_probs - batch.log_probs).exp(), batch.advantages, clip)
        (loss - Args.ent_coef * entropies.mean()).backward()
        weights = [*fresh.trunk.parameters(), *fresh.actor.parameters()]
        expected.append(torch.cat([weight.grad.flatten() for weight in weights]))
        return policy_phase_update(agent, optimizers, batch, clip, *rest)

    def auxiliary_gradient_beside_a_fresh_agent(agent, optimizer, *rest):
        fresh = afresh(agent)
        expected.append(auxiliary_gradient(fresh, Adam(fresh.parameters(), 1.0), *rest)["gradient"])
        return auxiliary_gradient(agent, optimizer, *rest)

    monkeypatch.setattr(ppg_procgen, "policy_phase_update", policy_update_beside_a_fresh_agent)
    monkeypatch.setattr(ppg_procgen, "auxiliary_gradient", auxiliary_gradient_beside_a_fresh_agent)
    PPG.train(**TWO_PHASES)
    assert "".join(step.name[0] for step in steps) == 2 * "pcpcaa"
    assert_close([step.gradient for step in steps if step.name != "critic"], expected)

    # Each optimizer starts with no momentum, and finds it as its own last step left it.
    momentum = {}
    for step in steps:
        assert torch.equal(step.before, momentum.get(step.name, torch.zeros_like(step.before)))
        momentum[step.name] = step.after


def test_annealing_spans_the_whole_run_and_reaches_every_optimizer(steps, monkeypatch):
    updates = spy_on(monkeypatch, ppg_procgen, "policy_phase_update")
    run = PPG.train(**TWO_PHASES, learning_rate=0.004, clip_coef=0.4, anneal_lr=True, anneal_clip=True)
    falling = [0.004, 0.003, 0.002, 0.001]
    rates = {name: [step.rate for step in steps if step.name == name] for name in ["policy", "critic", "auxiliary"]}
    assert rates["policy"] == rates["critic"] == logged(run, "charts/learning_rate") == pytest.approx(falling)
    assert rates["auxiliary"] == pytest.approx([0.003, 0.003, 0.001, 0.001])
    assert [update[3].item() for update in updates] == pytest.approx([0.4, 0.3, 0.2, 0.1])


def test_the_value_loss_does_not_reach_the_trunk_in_the_policy_phase():
    def weights_after_a_step(target):
        agent = new_agent()
        # Both optimizers hold the trunk here, so nothing but the cut in the graph protects it.
        optimizers = SimpleNamespace(policy=Adam(agent.parameters(), 0.01), critic=Adam(agent.parameters(), 0.01))
        zeros, log_probs = torch.zeros(2), torch.full([2], math.log(0.5))
        batch = Batch(images(2), tensor([0, 1]), log_probs, zeros, tensor([1.0, -1.0]), zeros + target)
        policy_phase_update(agent, optimizers, batch, tensor(0.2), True, True, Args(clip_vloss=False))
        return agent.state_dict()

    def parts_that_differ(one, other):
        return {name.split(".")[0] for name in one if not torch.equal(one[name], other[name])}

    high, low = weights_after_a_step(5.0), weights_after_a_step(-5.0)
    assert parts_that_differ(high, low) == {"critic"}
    assert parts_that_differ(high, new_agent().state_dict()) == {"trunk", "actor", "critic"}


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
    report = auxiliary_gradient(agent, Adam(agent.parameters(), 1.0), images(2), returns, old_log_probs, 4.0)

    # From the old policy to the new one; the other way round would give 0.0654.
    assert report["losses/aux/kl_loss"].item() == pytest.approx((0.5 * math.log(2) + 0.5 * math.log(2 / 3) + 0) / 2)
    assert report["losses/aux/aux_value_loss"].item() == pytest.approx((1 + 9) / 2 / 2)
    assert report["losses/aux/real_value_loss"].item() == pytest.approx((9 + 1) / 2 / 2)
    gradient = gradient_by_part(agent, report["gradient"])
    assert_close(gradient.actor[-2:], 4.0 * tensor([0.25 - 0.5, 0.75 - 0.5]) / 2)  # a head's biases come last
    assert_close(gradient.auxiliary_critic[-1], tensor(1.0 - 2))
    assert_close(gradient.critic[-1], tensor(3.0 - 2))


@pytest.mark.parametrize(("silenced", "trunk_learns"), [("critic", True), ("auxiliary_critic", False)])
def test_values_reach_the_trunk_through_the_auxiliary_critic_alone(silenced, trunk_learns):
    agent = new_agent()
    nn.init.zeros_(getattr(agent, silenced).weight)
    uniform = torch.full([2, 2], math.log(0.5))
    report = auxiliary_gradient(agent, Adam(agent.parameters(), 1.0), images(2), tensor([1.0, 2.0]), uniform, 0.0)
    assert gradient_by_part(agent, report["gradient"]).trunk.any() == trunk_learns


def test_each_auxiliary_epoch_covers_its_phase_with_the_policy_as_it_then_was(monkeypatch):
    rollouts, parts, divergences = spy_on(monkeypatch, ppg_procgen, "minibatches"), [], []

    def recording(agent, optimizer, *columns):
        report = auxiliary_gradient(agent, optimizer, *columns)
        parts.append(columns[:3])
        divergences.append(report["losses/aux/kl_loss"].item())
        return report

    def as_set(obs, *columns):
        return sorted(zip(obs.flatten(1).tolist(), *[column.tolist() for column in columns], strict=True))

    monkeypatch.setattr(ppg_procgen, "auxiliary_gradient", recording)
    PPG.train(**TWO_PHASES | {"e_auxiliary": 2})
    assert len(parts) == 8
    for phase in range(2):
        batches = [batch for batch, *_ in rollouts[2 * phase : 2 * phase + 2]]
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
        return len(memory["obs"]), len(memory["schedule"])

    assert stop_in("policy_phase_update", calls=1) == (2, 0)
    assert stop_in("auxiliary_gradient", calls=1) == (4, 3)
    assert stop_in("auxiliary_gradient", calls=3 + 3) == (4, 1)  # in the last phase, with no steps left to play
    resumed = PPG.train(**settings)
    assert "episodes restart" not in capsys.readouterr().out
    assert first_difference(whole, resumed) is None
    assert_close(checkpoint(whole)["pieces"], checkpoint(resumed)["pieces"], rtol=0, atol=0)


def test_both_sets_of_levels_are_scored_at_an_evaluation_that_ends_a_policy_phase():
    run = open_run(PPG.train(**TWO_PHASES, eval_frequency=8))
    for tag in ["eval/mean_return", "eval/training_levels_return", "eval/unseen_levels_return"]:
        assert sorted({row["global_step"] for row in run.metrics(tag)}) == [8, 16, 24, 32], tag


def test_a_phase_that_cannot_fit_in_memory_is_refused_at_the_start(capsys):
    line = refusal(PPG, capsys, n_iteration=10**10, total_timesteps=10**13)
    assert "--n-iteration 10000000000 needs" in line
    assert "of memory" in line

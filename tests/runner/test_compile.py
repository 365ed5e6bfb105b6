"""The compiled update against the eager one, and how a run chooses between them."""

import pytest
import torch

from catalog import checkpoint, needs_compiler, one_script, refusal, scripts_where
from cleanrl.tools.check.trials import history
from cleanrl.tools.run_folder import open_run
from onefile_runner.jit import fast_update
from onefile_runner.speed.bfloat16 import OutputLayer, keep_outputs_in_float32
from onefile_runner.speed.compiling import choose_to_compile
from released import released_path, released_script

pytestmark = needs_compiler


def every_update_but_quickly(*names):
    return scripts_where(lambda script: not script.one_env, quick=names)


def change_in_weights(script, run):
    agent, args = script.load(run)
    torch.manual_seed(args.seed)
    start = script.module.Agent(args, script.module.make_envs(args))
    return torch.nn.utils.parameters_to_vector(agent.parameters()) - torch.nn.utils.parameters_to_vector(
        start.parameters()
    )


@every_update_but_quickly("sac_continuous_action")  # test_edits.py compiles a PPO
def test_compiled_updates_match_eager_ones(script):
    difference, graphs, modes = difference_from_eager(script)
    assert 0 < difference < 0.005
    if script.pixels:  # it did compile, and annealing did not make it compile again
        assert 1 <= graphs <= 2
    else:
        assert (graphs, set(modes)) == (0, {"c"})


@pytest.mark.slow
@one_script
def test_what_c_cannot_take_goes_to_torch_compile(script, monkeypatch):
    monkeypatch.setattr(fast_update, "MOST_INPUT_BYTES", 0)
    difference, graphs, modes = difference_from_eager(script)
    assert 0 < difference < 0.005
    assert (graphs, modes) == (1, ["torch.compile"])


@every_update_but_quickly("ppo_continuous_action", "sac_continuous_action")
def test_traced_updates_match_eager_ones(script, monkeypatch):
    # As on a GPU, and with all of compiling but the C++, which takes half a minute a script.
    monkeypatch.setattr(fast_update, "MOST_INPUT_BYTES", -1)
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda update, options, **rest: compile(update, backend="aot_eager", **rest))
    difference, graphs, modes = difference_from_eager(script)
    assert difference < 0.005
    assert set(modes) == {"torch.compile"}
    assert len(modes) <= graphs <= max(len(modes) + script.has("tau"), 2)  # annealing adds none


def difference_from_eager(script):
    """How far a compiled run's weights end from an eager one's, as a share of how far they moved.

    Also the number of graphs that torch.compile made, and the mode of each function.
    """
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]
    graphs.clear()
    env_id = "Hopper-v5" if script.continuous else "CartPole-v1"
    settings = {"total_timesteps": 216 if script.has("buffer_size") else 256} | script.only_known(n_iteration=2)
    if script.continuous:
        settings |= script.only_known(max_assessment_steps=1, target_network_frequency=2)
    if script.has("plan_iterations"):  # rounding changes the planner's elites, and so its score
        settings["eval_episodes"] = 0
    if script.pixels:  # a ReLU that rounding tips over makes two longer runs part
        settings |= script.hasty
    eager, compiled = [
        script.train(env_id, compile=choice, run_dir=str(choice), **settings) for choice in [False, True]
    ]
    expected, actual = change_in_weights(script, eager), change_in_weights(script, compiled)
    for eager_row, compiled_row in zip(history(eager), history(compiled), strict=True):
        assert compiled_row == pytest.approx(eager_row, rel=5e-3, abs=1e-4)
    modes = [update["mode"] for update in checkpoint(compiled)["runner"]["speed"]["updates"]]
    return (actual - expected).norm() / expected.norm(), graphs["unique_graphs"], modes


@every_update_but_quickly("ppo", "sac_continuous_action", "ppo_lstm", "ppo_atari", "rainbow_atari")
def test_bf16_steps_the_same_way_and_keeps_float32_weights(script):
    settings = {"total_timesteps": 216 if script.has("buffer_size") else 128}
    settings |= script.only_known(policy_checkpoints=False)  # or TD7's saved policy stands still
    if script.pixels:
        settings |= script.only_known(update_epochs=1, e_policy=1, v_value=1, n_iteration=1, update_frequency=4)
    full, half = [script.train(bf16=choice, run_dir=str(choice), **settings) for choice in [False, True]]
    assert 0.9 < torch.cosine_similarity(change_in_weights(script, full), change_in_weights(script, half), dim=0) < 1
    assert torch.bfloat16 not in {weight.dtype for weight in checkpoint(half)["pieces"]["agent"].values()}


@one_script
def test_bf16_does_not_round_large_values(script):
    torch.manual_seed(0)
    args = script.module.Args()
    agent, obs = script.module.Agent(args, script.module.make_envs(args)), torch.linspace(-1, 1, 400).reshape(100, 4)
    torch.nn.init.constant_(agent.critic[-1].bias, 100)
    keep_outputs_in_float32(agent)
    with torch.autocast("cpu", torch.bfloat16):
        values = agent.value(obs)
    assert 0 < (values - agent.value(obs)).abs().max() < 0.02


def released_relative(script):
    """The script of the first release that has this one's agent."""
    return script.name.removesuffix("_tensor").removesuffix("_population")


@scripts_where(
    lambda script: released_path(released_relative(script)).exists(),
    quick=["ppo", "sac_continuous_action", "ppo_atari", "rainbow_atari"],
)
def test_bf16_spares_the_output_layers_and_no_others(script):
    args = script.args()
    agent = script.module.Agent(args, script.module.make_envs(args, evaluation=True))
    keep_outputs_in_float32(agent)
    released = released_script(released_relative(script))
    old_args = released.Args(**{name: getattr(args, name) for name in vars(released.Args())})
    old_agent = released.Agent(old_args, released.make_envs(old_args, evaluation=True))
    spared = {name for name, layer in agent.named_modules() if type(layer) is OutputLayer}
    assert spared == {name for name, layer in old_agent.named_modules() if type(layer) is released.OutputLayer}


@scripts_where(lambda script: script.one_env)
@pytest.mark.parametrize("word", ["--bf16", "--cuda-graphs"])
def test_a_script_with_no_update_to_compile_refuses_the_flags_for_one(script, word, capsys):
    assert f"{word} would have no effect" in refusal(script, capsys, word)


@scripts_where(lambda script: not script.one_env)
def test_the_choice_follows_from_the_flags(script):
    def chosen(**flags):
        return choose_to_compile(script.module.Args(**flags), script.module.COMPILE_FROM_STEPS)

    # An LSTM of 128 steps takes minutes to compile, which only a run longer than the default repays.
    # The tensor example is over in less than a minute, and a game with turns spends its time in PettingZoo.
    eager = ["ppo_atari_lstm", "pqn_atari_envpool_lstm", "ppo_continuous_action_tensor", "ppo_pettingzoo_turn_based"]
    assert chosen() == (script.name not in eager)
    assert [chosen(total_timesteps=10**8), chosen(total_timesteps=10**8, compile=False)] == [True, False]
    assert [chosen(total_timesteps=2_000), chosen(total_timesteps=2_000, compile=True)] == [False, True]


@one_script
def test_with_no_compiler_a_long_run_is_eager_and_says_so(script, capsys, monkeypatch):
    monkeypatch.setenv("CXX", "absent-compiler")
    assert open_run(script.train(compile=None, total_timesteps=10**7, stop_steps=256)).args["compile"] is False
    assert "No C++ compiler" in capsys.readouterr().out

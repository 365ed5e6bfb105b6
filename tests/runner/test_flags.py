"""Flags, however they are typed or saved, and the names that CleanRL's users know."""

import dataclasses
from pathlib import Path

import pytest

from catalog import (
    BY_NAME,
    CLEANRL,
    checkpoint,
    every_script,
    every_script_but_quickly,
    one_script,
    scripts_where,
    tags_of,
)
from cleanrl.tools.check.trials import first_difference, history
from cleanrl.tools.run_folder import open_run
from onefile_runner.base import script as runner_script
from onefile_runner.base.flags import read_command_line
from onefile_runner.errors import BadInput, flag
from onefile_runner.run.settings import settle
from script_text import FIRST_RUN_FLAG, LAST_RUN_FLAG


def parse(script, *words):
    return settle(runner_script.Script(vars(script.module)), read_command_line(script.module.Args, words)).args


def as_words(value):
    return map(str, value if isinstance(value, list) else [value])


@scripts_where(lambda script: script.name in CLEANRL)
def test_cleanrls_flags_and_defaults(script):
    expected = CLEANRL[script.name]["flags"] | {"save_model": True}
    if script.continuous:  # MuJoCo's tasks have a newer version
        expected["env_id"] = expected["env_id"].replace("-v4", "-v5")
    if script.has("v_min"):  # CleanRL's range is where the default one starts
        limit = script.module.ATOM_LIMIT
        assert (expected.pop("v_min"), expected.pop("v_max")) == (-limit, limit)
    defaults = dataclasses.asdict(parse(script))
    assert {name: defaults[name] for name in expected} == expected
    typed = [word for name, value in expected.items() for word in [f"--{name}", *as_words(value)]]
    assert dataclasses.asdict(parse(script, *typed)) == defaults


@scripts_where(lambda script: script.name in CLEANRL and not script.pixels)  # test_emulators.py has the others
def test_cleanrls_tags(script):
    assert tags_of(script.train(total_timesteps=384)) >= set(CLEANRL[script.name]["tags"])


@every_script
def test_the_flags_of_a_run_are_the_same_everywhere(script):
    def run_flags(script):
        text = script.path.read_text().partition(FIRST_RUN_FLAG)[2].partition(LAST_RUN_FLAG)[0]
        if script.takes_turns:  # a game only wins or loses, so a score needs more of them
            text = text.replace("eval_episodes: NonNegativeInt = 100 ", "eval_episodes: NonNegativeInt = 10 ")
        return text.splitlines()

    assert len(run_flags(script)) > 10
    assert run_flags(script) == run_flags(BY_NAME["ppo"])


@every_script_but_quickly("ppo", "ppo_atari_multigpu", "sac_her")
def test_help_explains_every_flag(script, capsys):
    with pytest.raises(SystemExit) as stop:
        script.module.main(["--help"])
    text = capsys.readouterr().out
    assert stop.value.code == 0
    assert "--env-kwargs JSON" in text
    assert script.module.__doc__[:15] in text
    assert all(flag(field.name) in text for field in dataclasses.fields(script.module.Args))


@one_script
@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("--no_cuda", "cuda", False),
        ("--no-cuda", "cuda", False),
        ("--cuda False", "cuda", False),
        ("--track true --seed 2", "track", True),
        ("--track --seed 2", "track", True),
        ("--no-compile", "compile", False),
        ("--compile", "compile", True),
        ("--gamma=3e-1", "gamma", 0.3),
        ("--total-timesteps 1e6", "total_timesteps", 1_000_000),
        ("--total_timesteps 1_000_000", "total_timesteps", 1_000_000),
        ("--seed 3 --seed 0", "seed", 0),
        ("--stop-return -100", "stop_return", -100.0),
        ("--stop-return None", "stop_return", None),
        ("--exp-name 007", "exp_name", "007"),
        ('--env-kwargs={"a":"b=c"}', "env_kwargs", {"a": "b=c"}),
    ],
)
def test_spellings(script, words, name, value):
    parsed = getattr(parse(script, *words.split()), name)
    assert (parsed, type(parsed)) == (value, type(value))


@one_script
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("separator", ["-", "_"])
def test_configs(script, encoding, newline, separator):
    lines = [
        "# é",
        f"total{separator}timesteps = 1e6",
        "gamma = 1",
        "seed = 5",
        f"[env{separator}kwargs]",
        "g-force = 2",
    ]
    Path("tuned.toml").write_bytes(newline.join(lines).encode(encoding))
    args = parse(script, "--seed", "6", "--config", "tuned.toml")
    assert (args.total_timesteps, args.gamma, args.seed, args.env_kwargs) == (1_000_000, 1, 6, {"g-force": 2})
    assert type(args.total_timesteps) is int


@one_script
@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_config_in_another_encoding_is_refused(script, encoding):
    Path("tuned.toml").write_bytes("exp_name = 'é'".encode(encoding))
    with pytest.raises(BadInput, match=r"tuned\.toml is not in UTF-8; save it again"):
        parse(script, "--config", "tuned.toml")


@every_script_but_quickly("ppo", "sac_continuous_action", "ppo_atari_multigpu")
def test_a_runs_args_repeat_it_in_a_new_folder(script):
    original = script.train(seed=7, resume=True, **script.hasty)
    assert script.module.main(["--config", "run/args.json"]) == 0
    (repeat,) = Path("runs").iterdir()
    assert first_difference(original, repeat) is None


# These act only on GPUs, on several ranks or on Procgen's levels, and are tested there.
NOT_FOR_A_TINY_TASK = {"backend", "device_ids", "num_levels", "eval_levels"}
NOT_FOR_A_TINY_TASK |= {"logged_envs", "guess_final_obs"}  # test_tensor.py shows their effects
NOT_FOR_A_TINY_TASK |= {"actor_groups", "critic_groups", "stagger_episodes"}  # as test_robots.py does for these
NOT_FOR_A_TINY_TASK |= {"choices", "ranges", "pbt_interval", "seeds_per_layout"}  # as test_population.py does for these
NOT_FOR_A_TINY_TASK |= {"teacher_eval_episodes"}  # and test_qdagger.py for this
NOT_FOR_A_TINY_TASK |= {"image_size", "action_repeat", "camera_id", "shadows", "saturation_coef"}  # in test_drqv2.py
NOT_FOR_A_TINY_TASK |= {"action_masks", "world_size"}  # in test_recurrent_masks.py and test_ranks.py
# These choose the opponents, as test_turn_based.py shows.
NOT_FOR_A_TINY_TASK |= {"random_share", "earlier_share", "earlier_frequency", "num_earlier_selves", "cooperative"}
# These need long assessments or large errors, which test_td7.py has.
NOT_FOR_TD7 = {"long_assessments_from", "assessment_episodes", "reset_weight", "prioritized_replay_alpha"}


def another_value(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return {"future": "final", "absolute": "relative"}.get(value, "GELU")  # any other is an activation
    if isinstance(value, list):  # of hidden sizes
        return [8, *value]
    return value + 4 if isinstance(value, int) else (value / 2 or 0.01)


@every_script_but_quickly("dqn")
def test_every_flag_of_the_algorithm_changes_the_run(script):
    def outcome(run):
        return history(run), [weight.numpy().tobytes() for weight in checkpoint(run)["pieces"]["agent"].values()]

    # In this short run the buffer fills up, epsilon's fall and the warm-up end, and every limit binds.
    base = script.only_known(buffer_size=60, exploration_fraction=0.9, max_grad_norm=0.01, clip_coef=0.02)
    base |= script.only_known(learning_starts=104, target_network_frequency=10, renorm_warmup=2)
    base |= script.only_known(num_steps=8, update_epochs=2, sequence_length=4, n_iteration=2, update_proportion=0.5)
    base |= {"local_num_envs" if script.has("local_num_envs") else "num_envs": 2}
    base |= {"total_timesteps": 120 if script.has("buffer_size") else 48}
    if script.has("train_frequency"):
        base["total_timesteps"] = 256
    if script.has("sequence_length") and script.has("num_steps"):
        base |= {"num_steps": 16, "num_minibatches": 2, "total_timesteps": 96}
    if script.offline or script.one_env:
        base["total_timesteps"] = 100  # where it first logs
    base |= script.only_known(teacher_steps=8, offline_steps=2, max_assessment_steps=1, max_shift=0.15)
    run = script.train(**base)
    saved, reference = open_run(run).args, outcome(run)
    left_out = NOT_FOR_A_TINY_TASK | (NOT_FOR_TD7 if script.has("policy_checkpoints") else set())
    precision = [] if script.one_env else ["bf16"]
    names = [name for name in saved if name not in left_out]
    for name in [*names[names.index("total_timesteps") + 1 : names.index("seed") + 1], *precision]:
        value = 1e-9 if saved[name] is None else another_value(saved[name])
        assert outcome(script.train(run_dir=name, **base | {name: value})) != reference, name


@one_script
def test_determinism_reaches_torch(script):
    torch = script.module.torch
    script.train(torch_deterministic=False, run_dir="loose")
    assert not torch.backends.cudnn.deterministic
    script.train()
    assert torch.backends.cudnn.deterministic

"""Time Stable-Baselines3 or SBX with the hyperparameters of one of our scripts. speed.py starts this.

python speed_peer.py LIBRARY SCRIPT ENV_ID WARM_UP STEPS [THE SCRIPT'S FLAGS]
"""

import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize


def ppo_settings(args: Any) -> dict[str, Any]:
    return {
        "learning_rate": args.learning_rate,
        "n_steps": args.num_steps,
        "batch_size": args.num_envs * args.num_steps // args.num_minibatches,
        "n_epochs": args.update_epochs,
        "gae_lambda": args.gae_lambda,
        "clip_range": args.clip_coef,
        "clip_range_vf": args.clip_coef,
        "ent_coef": args.ent_coef,
        "vf_coef": args.vf_coef,
        "max_grad_norm": args.max_grad_norm,
        "policy_kwargs": {"net_arch": [64, 64]},
    }


def replay_settings(args: Any) -> dict[str, Any]:
    names = ["buffer_size", "batch_size", "learning_starts", "tau", "gradient_steps"]
    return {name: getattr(args, name) for name in names}


def dqn_settings(args: Any) -> dict[str, Any]:
    return replay_settings(args) | {
        "learning_rate": args.learning_rate,
        "train_freq": args.train_frequency,
        "target_update_interval": args.target_network_frequency,
        "exploration_fraction": args.exploration_fraction,
        "exploration_final_eps": args.end_e,
        "policy_kwargs": {"net_arch": [120, 84]},
    }


def sac_settings(args: Any) -> dict[str, Any]:
    # One actor step for each critic step, as in ours, where they come in pairs.
    return replay_settings(args) | {"learning_rate": args.policy_lr, "policy_kwargs": {"net_arch": [256, 256]}}


PEERS = {
    "ppo": ("PPO", ppo_settings),
    "ppo_continuous_action": ("PPO", ppo_settings),
    "dqn": ("DQN", dqn_settings),
    "sac_continuous_action": ("SAC", sac_settings),
}


def main() -> None:
    library, script, env_id, warm_up, steps, *flags = sys.argv[1:]
    args, *_ = importlib.import_module(f"cleanrl.{script}").resolve_args(flags)
    algorithm, settings = PEERS[script]
    envs = make_vec_env(env_id, args.num_envs, seed=args.seed, monitor_dir="monitor")
    if getattr(args, "norm_obs", False):
        envs = VecNormalize(envs, gamma=args.gamma)
    learner = getattr(importlib.import_module(library), algorithm)
    model = learner("MlpPolicy", envs, gamma=args.gamma, seed=args.seed, tensorboard_log="logs", **settings(args))

    model.learn(int(warm_up))
    first_step, started = model.num_timesteps, time.time()
    model.learn(int(steps), reset_num_timesteps=False)
    report = {"steps": model.num_timesteps - first_step, "started": started, "ended": time.time()}
    Path("timing.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()

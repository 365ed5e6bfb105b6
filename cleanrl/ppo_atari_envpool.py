"""Proximal Policy Optimization (PPO) for Atari games, on EnvPool.

This is ppo_atari.py with other environments. EnvPool runs the emulators, skips frames, shrinks and stacks them in C++,
on one thread for each core. That pays where the emulators hold training back, as they do beside a GPU.

Papers: Schulman et al. 2017, "Proximal Policy Optimization Algorithms", https://arxiv.org/abs/1707.06347
        Schulman et al. 2016, "... Generalized Advantage Estimation" (GAE), https://arxiv.org/abs/1506.02438
        Weng et al. 2022, "EnvPool: A Highly Parallel ... Execution Engine", https://arxiv.org/abs/2206.10558
Beyond the PPO paper: as in ppo_atari.py. EnvPool's -v5 games, unlike Gymnasium's, have no sticky actions,
and it waits for a random time after each lost life as well as before each game.
A time limit is not the end of the task, so its last observation is bootstrapped from.
EnvPool cannot be saved: after a resume the learner is whole, but the games restart.

    pip install torch gymnasium tensorboard tyro pydantic tqdm filelock threadpoolctl envpool
    python ppo_atari_envpool.py --env-id Breakout-v5
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

# A few helpers stand at the end of the file, with the bookkeeping:
#   Adam(...).minimize(loss)  zero_grad, backward and step in one call
#   on_arrays(module)         the module as a function of NumPy arrays, which is faster for acting
#   true_next_obs(obs, info)  what each action led to, even where the environment has since been reset
#   require(condition, text)  bad input ends the run with this text
#   vectorize(make_env, ...)  environments side by side, each recorded so that a run can resume
#   OutputLayer               nn.Linear, kept in float32 under --bf16

Fraction = Annotated[float, Field(ge=0, le=1)]

PREFERS_GPU = True  # for --device auto: convolutions are many times faster on a GPU
COMPILE_FROM_STEPS = 200_000  # a shorter run does not repay compiling


@dataclass
class Args:
    """PPO for Atari, on EnvPool."""

    env_id: str = "Breakout-v5"  # one of EnvPool's Atari games, or module:Id-v0
    total_timesteps: PositiveInt = 10_000_000  # steps of four frames each, summed over environments
    learning_rate: PositiveFloat = 2.5e-4  # Adam's step size
    num_envs: PositiveInt = 8  # environments played side by side (N in the paper)
    num_steps: PositiveInt = 128  # steps of each environment in one rollout (T)
    gamma: Fraction = 0.99  # discount factor
    gae_lambda: Fraction = 0.95  # 0 trusts the critic, 1 trusts the rewards that followed
    num_minibatches: PositiveInt = 4  # gradient steps in one pass over a rollout
    update_epochs: PositiveInt = 4  # passes over each rollout (K)
    clip_coef: PositiveFloat = 0.1  # how far the probability ratio may profitably move from 1 (epsilon)
    clip_vloss: bool = True  # limit the critic's move by the same amount
    norm_adv: bool = True  # standardise the advantages of each minibatch
    ent_coef: NonNegativeFloat = 0.01  # weight of the entropy bonus (c2)
    vf_coef: NonNegativeFloat = 0.5  # weight of the value loss (twice c1, since that loss is halved)
    max_grad_norm: PositiveFloat = 0.5  # longer gradients are scaled down to this norm
    target_kl: PositiveFloat | None = None  # skip a rollout's remaining epochs once the policy has moved this far
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    anneal_clip: bool = False  # lower clip_coef linearly to 0
    frame_stack: PositiveInt = 4  # latest frames that the agent sees at once; one alone shows no motion

    seed: NonNegativeInt = 1  # the same seed gives the same run
    exp_name: str = Path(__file__).stem  # names the run folder and the W&B group
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # a JSON object passed to the environment
    run_dir: str | None = None  # the run's folder; by default a new one under runs/
    resume: bool = False  # continue the run in --run-dir, or start it if there is none
    config: str | None = None  # take defaults from a TOML file or a run's args.json
    init_from: str | None = None  # start from the weights in a .pt file or a run folder
    eval_frequency: NonNegativeInt = 500_000  # steps between evaluations; 0 leaves only the final one
    eval_episodes: PositiveInt = 10  # episodes in each evaluation
    stop_return: float | None = None  # stop when an evaluation reaches this mean return
    stop_patience: PositiveInt | None = None  # stop after this many evaluations without a new best
    checkpoint_minutes: PositiveFloat = 5.0  # time between checkpoints; Ctrl-C and SIGTERM also save one
    save_model: bool = True  # write model.pt and best.pt
    capture_video: bool = False  # film evaluation episodes into videos/
    track: bool = False  # log to Weights & Biases as well as TensorBoard
    wandb_project_name: str = "cleanRL"  # the W&B project
    wandb_entity: str | None = None  # the W&B user or team
    device: str = "auto"  # auto, cpu, cuda, cuda:N or mps
    cuda: bool = True  # --no-cuda keeps the run on the CPU
    torch_deterministic: bool = True  # on a GPU, cuDNN and the compiler pick only kernels that repeat their results
    num_threads: PositiveInt = 1  # threads for torch and NumPy
    async_envs: bool = False  # one process for each environment; pays off when a step is slow
    compile: bool | None = None  # --compile or --no-compile; by default, long runs compile their update
    bf16: bool = False  # bfloat16 matrix products in the update; pays off with wide networks


def make_envs(args: Args, evaluation: bool = False) -> gym.vector.VectorEnv:
    """Games side by side. One whose episode ends is reset within the same step."""
    if ":" in args.env_id:  # an environment of your own, which EnvPool cannot run
        return vectorize(lambda: load_own_task(args), args, evaluation)
    settings = {"episodic_life": True, "reward_clip": True, "stack_num": args.frame_stack}
    return Pool(atari_task(args), settings, args, evaluation)


class Pool(gym.vector.VectorEnv):
    """EnvPool, made to behave as the scripts expect: it resets within the same step, and reports whole games."""

    def __init__(self, task_id: str, settings: dict[str, Any], args: Args, evaluation: bool) -> None:
        import envpool

        require(not args.async_envs, "--async-envs: EnvPool has threads of its own; leave it out")
        self.num_envs, self.evaluation = 1 if evaluation else args.num_envs, evaluation
        self.origin = self.steps = 0  # the run's seed, and the steps taken since: together they seed a new pool
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP, "render_fps": 15}
        self.build = functools.partial(envpool.make_gymnasium, task_id, **settings | args.env_kwargs)
        taken = {"seed", "env_seed", "num_envs", "batch_size"} & set(args.env_kwargs)
        require(not taken, f"--env-kwargs: the script sets {', '.join(taken)} itself; leave it out")
        limit = args.env_kwargs.get("max_episode_steps", 1)
        require(isinstance(limit, int) and limit > 0, f"--env-kwargs: max_episode_steps is {limit}; make it a count")
        try:
            self.pool: Any = self.build()
        except ImportError:  # only Procgen loads a library of the system
            raise BadInput(f"--env-id {args.env_id} needs Qt 5, which is missing: apt install libqt5gui5") from None
        except (TypeError, ValueError, AssertionError) as error:
            raise BadInput(f"--env-kwargs: {task_id} refuses them ({str(error).splitlines()[0]}); mend them") from None
        self.single_observation_space, self.single_action_space = self.pool.observation_space, self.pool.action_space
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, self.num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Build a new pool, since one is seeded only then. It cannot be saved, so a resumed run starts new games."""
        self.origin, self.steps = options["recordings"] if options else (seed or 0, 0)
        # Hashing keeps apart the streams of all runs and environments, and the parts of a resumed run.
        seeds = np.random.SeedSequence([self.origin, self.evaluation, self.steps]).generate_state(self.num_envs) >> 1
        self.pool.close()
        self.pool = self.build(num_envs=self.num_envs, env_seed=seeds.tolist())
        self.returns, self.lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        return self.pool.reset()[0], {}

    def step(self, actions: Any) -> Any:
        obs, rewards, terminated, truncated, raw = self.pool.step(np.asarray(actions, np.int32))
        self.steps += 1
        self.returns += raw.get("reward", rewards)  # before clipping
        self.lengths += 1
        ended = np.flatnonzero(terminated | truncated).astype(np.int32)
        if not len(ended):
            return obs, rewards, terminated, truncated, {}

        is_lost = raw.get("terminated", terminated).astype(bool)  # the game, and not only a life
        is_over, terminated = is_lost | truncated, is_lost | terminated  # EnvPool lets a time limit hide a loss
        games = {"episode": {"r": self.returns.copy(), "l": self.lengths.copy()}, "_episode": is_over}
        self.returns[is_over], self.lengths[is_over] = 0, 0
        final_obs = [obs[env].copy() if env in ended else None for env in range(self.num_envs)]
        # EnvPool spends the next step on resetting, so take that now. Its `reset` would restart a game that goes on.
        first_obs, *_, restarted = self.pool.step(np.zeros_like(ended), ended)
        obs[restarted["env_id"]] = first_obs
        return obs, rewards, terminated, truncated, {"final_obs": final_obs, "final_info": games}

    def call(self, _name: str) -> tuple[int, int]:
        """All that a checkpoint can record of the games."""
        return self.origin, self.steps

    def render(self) -> Any:
        return tuple(self.pool.render())

    def close_extras(self, **_options: Any) -> None:
        self.pool.close()


class NatureCNN(nn.Module):
    """The network of Mnih et al. 2015, up to its last hidden layer: uint8 (batch, *shape) -> (batch, 512)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(shape[0], 32, kernel_size=8, stride=4),
            nn.ReLU(),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 64, kernel_size=3, stride=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(convolved_size(*shape[1:]), 512),
            nn.ReLU(),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(scale_pixels(images))


def scale_pixels(images: Tensor) -> Tensor:
    """Bytes to floats in [0, 1]: (batch, channels, height, width). Convolutions are faster with the channels last."""
    return images.contiguous(memory_format=torch.channels_last) / 255


def convolved_size(height: int, width: int) -> int:
    """How many numbers the three convolutions leave of an image: 64 x 7 x 7 of 84 x 84."""
    return 64 * ((height - 28) // 8) * ((width - 28) // 8)


def orthogonal(network: nn.Module, gain: float) -> nn.Module:
    """`network`, with orthogonal weights and no biases to begin with. `gain` sets the size of each layer's outputs."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)
    return network


class Agent(nn.Module):
    """The actor and the critic are one layer each, and read the features of one trunk."""

    def __init__(self, args: Args, envs: Any) -> None:
        super().__init__()
        self.obs_shape = envs.single_observation_space.shape
        self.num_actions = int(envs.single_action_space.n)
        self.first_action = int(envs.single_action_space.start)
        self.trunk = orthogonal(NatureCNN(self.obs_shape), gain=math.sqrt(2))
        self.actor = orthogonal(OutputLayer(512, self.num_actions), gain=0.01)  # starts nearly uniform
        self.critic = orthogonal(OutputLayer(512, 1), gain=1.0)

    def value(self, features: Tensor) -> Tensor:
        """V(s): (..., 512) -> (...)."""
        return self.critic(features).squeeze(-1)

    def log_prob_and_entropy(self, features: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """log pi(a|s) and the entropy of pi(.|s): (..., 512), (...) -> (...), (...)."""
        log_probs = self.actor(features).log_softmax(-1)
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        return log_probs.gather(-1, actions.unsqueeze(-1)).squeeze(-1), entropy

    def forward(self, obs: Tensor) -> Tensor:
        """The most likely action, as the environment takes it: uint8 (batch, *obs_shape) -> (batch,)."""
        return self.actor(self.trunk(obs)).argmax(-1) + self.first_action

    def act(self, obs: np.ndarray, state: Any = None) -> tuple[np.ndarray, Any]:
        """`forward` on arrays. Only recurrent agents use `state`."""
        return on_arrays(self)(obs), state


class Batch(NamedTuple):
    """What the update learns from, one row for each step played."""

    obs: Tensor
    actions: Tensor
    log_probs: Tensor  # under the policy that played
    values: Tensor  # under the critic of that time
    advantages: Tensor
    returns: Tensor  # the critic's targets


def minibatches(batch: Batch, count: int, rng: np.random.Generator) -> Iterator[Batch]:
    """Shuffle the rows and deal them into `count` parts."""
    order = torch.as_tensor(rng.permutation(len(batch.obs)), device=batch.obs.device)
    parts = [column.index_select(0, order).tensor_split(count) for column in batch]
    for columns in zip(*parts, strict=True):
        yield Batch(*columns)


def gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Generalised advantage estimates, equations 11 and 12 of the PPO paper. All shapes are (num_steps, num_envs)."""
    # Nothing follows a termination. After a time limit the task would have gone on, so its next value counts.
    deltas = rewards + gamma * next_values * ~terminated - values
    # Either kind of ending cuts the sum, since the next row belongs to another episode.
    decays = gamma * gae_lambda * ~(terminated | truncated)
    # Sum backwards in time. NumPy does such a loop several times faster than torch.
    advantages, decays_by_step = deltas.cpu().numpy().copy(), decays.cpu().numpy()
    for step in reversed(range(len(advantages) - 1)):
        advantages[step] += decays_by_step[step] * advantages[step + 1]
    return torch.as_tensor(advantages, device=rewards.device)


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip: Tensor) -> Tensor:
    """Minus the clipped surrogate objective, equation 7: (batch,), (batch,), () -> ()."""
    clipped_ratio = ratio.clamp(1 - clip, 1 + clip)
    return -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()


def critic_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: Tensor | None) -> Tensor:
    """Half the squared error; with `clip`, a value gains nothing by moving further than that. (batch,) each -> ()."""
    if clip is not None:
        with torch.no_grad():
            clipped = values.clamp(old_values - clip, old_values + clip)
            clipped_is_worse = (clipped - returns).abs() > (values - returns).abs()
        values = torch.where(clipped_is_worse, clipped, values)  # the larger of the two errors counts
    return 0.5 * nn.functional.mse_loss(values, returns)


def pixel_update(agent: Agent, optimizer: "Adam", batch: Batch, clip: Tensor, args: Args) -> dict[str, Tensor]:
    """PPO's step, with features in the place of observations. Its gradient flows through them into the trunk."""
    features = agent.trunk(batch.obs)
    return ppo_update(agent, optimizer, batch._replace(obs=features), clip, args)


def ppo_update(agent: Agent, optimizer: "Adam", batch: Batch, clip: Tensor, args: Args) -> dict[str, Tensor]:
    """One gradient step on equation 9."""
    log_probs, entropies = agent.log_prob_and_entropy(batch.obs, batch.actions)
    log_ratio = log_probs - batch.log_probs
    advantages = batch.advantages
    if args.norm_adv and len(advantages) > 1:  # one sample has no spread
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

    policy_loss = clipped_policy_loss(log_ratio.exp(), advantages, clip)
    value_loss = critic_loss(agent.value(batch.obs), batch.values, batch.returns, clip if args.clip_vloss else None)
    entropy = entropies.mean()
    optimizer.minimize(policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy, args.max_grad_norm)
    return {"losses": torch.stack([policy_loss, value_loss, entropy]).detach(), "log_ratio": log_ratio.detach()}


def ppo_metrics(reports: list[dict[str, Tensor]], batch: Batch, clip: Tensor) -> dict[str, Tensor]:
    """The figures to log, from what `ppo_update` returned during one epoch."""
    policy_loss, value_loss, entropy = torch.stack([report["losses"] for report in reports]).mean(0)
    log_ratio = torch.cat([report["log_ratio"] for report in reports])
    unexplained = (batch.returns - batch.values).var(correction=0) + 1e-8
    return {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/old_approx_kl": -log_ratio.mean(),
        "losses/approx_kl": (log_ratio.expm1() - log_ratio).mean(),  # the same expectation, with less noise
        "losses/clipfrac": (log_ratio.expm1().abs() > clip).float().mean(),
        "losses/explained_variance": 1 - unexplained / (batch.returns.var(correction=0) + 1e-8),
    }


def train(args: Args, run: "Run") -> None:
    """Algorithm 1 of the paper."""
    batch_size = args.num_envs * args.num_steps
    require_a_rollout(args, batch_size, args.num_minibatches)
    envs = make_envs(args)
    agent = Agent(args, envs).to(run.device)
    optimizer = Adam(agent.parameters(), args.learning_rate, eps=1e-5)
    update = run.compile(pixel_update)
    obs = run.start(envs, agent=agent, optimizer=optimizer)  # what is named here is checkpointed
    trunk, actor = on_arrays(agent.trunk), on_arrays(agent.actor)

    while run.keep_going(batch_size):  # evaluates, checkpoints and stops here
        # 1. Play. The largest logit after adding Gumbel noise is a sample from the policy.
        steps = []
        encoded = trunk(obs)  # the features are kept, so that each frame is convolved once
        for noise in run.rng.gumbel(size=(args.num_steps, args.num_envs, agent.num_actions)):
            action = (actor(encoded) + noise).argmax(-1)
            next_obs, reward, terminated, truncated, info = envs.step(action + agent.first_action)
            run.count_step(info)
            next_encoded = trunk(next_obs)
            # Only a time limit needs the last screen of an episode: nothing follows any other ending.
            reached = trunk(true_next_obs(next_obs, info)) if truncated.any() else next_encoded
            steps.append((obs, action, reward, encoded, reached, terminated, truncated))
            obs, encoded = next_obs, next_encoded

        # 2. Estimate the advantages. Every tensor here starts with (num_steps, num_envs).
        rollout = [run.tensor(column) for column in zip(*steps, strict=True)]
        states, actions, rewards, features, next_features, terminations, truncations = rollout
        with torch.no_grad():
            log_probs, _ = agent.log_prob_and_entropy(features, actions)
            values, next_values = agent.value(features), agent.value(next_features)
            advantages = gae(rewards, values, next_values, terminations, truncations, args.gamma, args.gae_lambda)
            columns = [states, actions, log_probs, values, advantages, advantages + values]
            batch = Batch(*[column.flatten(0, 1) for column in columns])

        # 3. Learn from the rollout, several times over.
        remaining = 1 - (run.global_step - batch_size) / args.total_timesteps
        optimizer.learning_rate.fill_(args.learning_rate * (remaining if args.anneal_lr else 1))
        clip = run.tensor(args.clip_coef * (remaining if args.anneal_clip else 1.0))
        for _epoch in range(args.update_epochs):
            reports = []
            for minibatch in minibatches(batch, args.num_minibatches, run.rng):
                reports.append(update(agent, optimizer, minibatch, clip, args))
            if args.target_kl is not None and ppo_metrics(reports, batch, clip)["losses/approx_kl"] > args.target_kl:
                break

        # 4. Log the last epoch.
        run.log(
            ppo_metrics(reports, batch, clip) | {"charts/learning_rate": optimizer.learning_rate} | average_return(run)
        )


def average_return(run: "Run") -> dict[str, float]:
    """The mean of the last 20 games, once there is one."""
    return {"charts/avg_episodic_return": float(np.mean(run.recent_returns))} if run.recent_returns else {}


def require_a_rollout(args: Args, batch_size: int, num_minibatches: int) -> None:
    rollout = f"one rollout (--num-envs x --num-steps = {batch_size})"
    require(
        args.total_timesteps >= batch_size,
        f"--total-timesteps {args.total_timesteps} is less than {rollout}, so nothing would be learned; raise it",
    )
    require(num_minibatches <= batch_size, f"--num-minibatches {num_minibatches} exceeds {rollout}; lower it")


def atari_task(args: Args) -> str:
    """--env-id, if it is one of EnvPool's Atari games."""
    require_package("envpool", "envpool", f"--env-id {args.env_id}")
    import envpool

    games = [name for name, (module, *_) in envpool.registration.registry.specs.items() if module == "envpool.atari"]
    require(
        args.env_id in games, f"--env-id {args.env_id} is not in EnvPool; did you mean {nearest(args.env_id, games)}?"
    )
    return args.env_id


# An environment of your own, named as module:Id-v0, needs the rest.


def load_own_task(args: Args) -> gym.Env:
    """A Gymnasium environment with images, prepared as EnvPool prepares a game."""
    env = load_env(args)
    require_pixel_task(env, args)
    return FrameStack(env, args.frame_stack)


def require_pixel_task(env: gym.Env, args: Args) -> None:
    space, actions = env.observation_space, env.action_space
    shape = space.shape or ()
    require(
        space.dtype == np.uint8 and len(shape) >= 2 and shape[2:] in [(), (1,), (3,)],
        f"--env-id {args.env_id} shows {space} and this script needs uint8 images, (height, width) or "
        "(height, width, 1 or 3); for other observations use ppo.py, dqn.py or ppo_composite.py",
    )
    require(
        isinstance(actions, gym.spaces.Discrete),
        f"--env-id {args.env_id} has {actions} actions and this script needs Discrete ones; use ppo_composite.py",
    )


class FrameStack(gym.Wrapper):
    """Shows the last `count` screens, small and grey, and clips rewards so that one step size suits all games."""

    def __init__(self, env: gym.Env, count: int) -> None:
        super().__init__(env)
        require_package("cv2", "opencv-python-headless", "shrinking images")
        self.count, self.shape = count, frame_shape(env.observation_space)
        self.observation_space = gym.spaces.Box(0, 255, (count, *self.shape), np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        screen, info = self.env.reset(seed=seed, options=options)
        self.frames = [grey_frame(screen, self.shape)] * self.count
        return np.stack(self.frames), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        screen, reward, terminated, truncated, info = self.env.step(action)
        self.frames = [*self.frames[1:], grey_frame(screen, self.shape)]
        return np.stack(self.frames), min(max(float(reward), -1.0), 1.0), terminated, truncated, info


def frame_shape(space: gym.Space) -> tuple[int, int]:
    """84 x 84 for Atari. A smaller image keeps its size, down to the 36 that the network needs."""
    height, width = np.clip((space.shape or ())[:2], 36, 84).tolist()
    return height, width


def grey_frame(screen: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    import cv2

    grey = cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY) if screen.shape[2:] == (3,) else screen
    return cv2.resize(grey, shape[::-1], interpolation=cv2.INTER_AREA)


# ======================================================================================================================
# Bookkeeping: flags, environments, evaluation, logs and checkpoints. The same in every script; the algorithm ends here.
# ======================================================================================================================
import contextlib
import ctypes.util
import difflib
import errno
import functools
import glob
import importlib
import importlib.metadata
import importlib.util
import io
import itertools
import json
import logging
import multiprocessing
import os
import platform
import random
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tomllib
import types
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, fields, replace
from typing import BinaryIO

import filelock
import pydantic
import threadpoolctl
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

FORMAT = 1  # of the run folder
RUN_FILES = ["args.json", "meta.json", "script.py", "metrics.jsonl", "model.pt", "best.pt", "checkpoint.pt"]
SOURCE = Path(__file__).read_bytes()  # read now, in case the file is edited while it runs
DISK_FULL = [errno.ENOSPC, errno.EDQUOT, errno.EFBIG]
STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]
if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
    STOP_SIGNALS.append(signal.SIGHUP)
GOALS = ["total_timesteps", "stop_return", "stop_patience"]
# These say when a run ends, and where and how it executes. A resumed run may change no other flag.
FREE_ON_RESUME = {
    *GOALS,
    *("run_dir", "resume", "config", "checkpoint_minutes", "capture_video"),
    *("track", "wandb_project_name", "wandb_entity", "device", "cuda", "num_threads", "async_envs", "compile"),
    *("device_ids", "backend"),
}


class BadInput(Exception):
    """A mistake that the user can mend. It is reported as one line, with exit status 2."""


class WriteFailed(Exception):
    """The disk, or W&B, will not take what the run writes."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise BadInput(message)


def require_package(module: str, package: str, needed_by: str) -> None:
    require(importlib.util.find_spec(module), f"{needed_by} needs a package that is missing: pip install {package}")


def say(message: str, is_error: bool = False) -> None:
    """Print a line without tearing the progress bar. If its reader has gone, the run carries on in silence."""
    stream = sys.stderr if is_error else sys.stdout
    try:
        tqdm.write(message, stream)
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


# ---- Flags -----------------------------------------------------------------------------------------------------------


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def nearest(word: str, choices: Iterable[str]) -> str:
    by_lower_case = {choice.lower(): choice for choice in choices}
    return by_lower_case[difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0)[0]]


def check_flags(flags: dict[str, Any], source: str = "") -> dict[str, Any]:
    """Convert names and values, from the command line or a file, to those that `Args` declares."""
    declared: dict[str, Any] = {entry.name: entry.type for entry in fields(Args)}
    checked = {}
    for key, value in flags.items():
        name = key.replace("-", "_")
        require(name in declared, f"{source}{flag(key)} is not a flag; did you mean {flag(nearest(name, declared))}?")
        adapter = pydantic.TypeAdapter(declared[name], config={"allow_inf_nan": False})
        readings = [None, value] if value == "None" else [value]
        with contextlib.suppress(ValueError, TypeError):
            readings.append(json.loads(value))  # 1e6 as an integer, and --env-kwargs
        for reading in readings:
            try:
                checked[name] = adapter.validate_python(reading)
                break
            except pydantic.ValidationError as error:
                problem = error.errors()[0]["msg"].lower().replace("dictionary", "JSON object, such as '{\"size\": 3}'")
        is_bare = isinstance(value, bool) and not isinstance(checked.get(name), bool)
        require(not is_bare, f"{source}{flag(name)} is not a switch; give it a value")
        if name not in checked:
            raise BadInput(f"{source}{flag(name)} {value}: {problem}")
    return checked


def read_command_line(words: list[str]) -> dict[str, Any]:
    """Accept --name value, --name=value, --name and --no-name, with hyphens or underscores. A list takes many."""
    flags: dict[str, Any] = {}
    lists = [entry.name for entry in fields(Args) if entry.default_factory is list]
    awaiting_value = ""
    for word in words:
        if not word.startswith("--") and awaiting_value in lists:
            flags[awaiting_value].append(word)
            continue
        if not word.startswith("--"):
            require(awaiting_value, f"{word!r} belongs to no flag; write --name value, and quote values with spaces")
            flags[awaiting_value], awaiting_value = word, ""
            continue
        name, equals, value = word[2:].partition("=")
        name, awaiting_value = name.replace("-", "_"), ""
        if name in lists:
            flags[name], awaiting_value = value.split(), name
        elif equals:
            flags[name] = value
        elif name.startswith("no_") and not hasattr(Args, name):
            flags[name.removeprefix("no_")] = False
        else:
            flags[name], awaiting_value = True, name
    return check_flags(flags)


def read_table(path: Path, source: str) -> dict[str, Any]:
    """The contents of a JSON or TOML file."""
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))  # editors on Windows add a BOM, or write UTF-16
        table = json.loads(text if path.suffix.lower() == ".json" else json.dumps(tomllib.loads(text)))
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(f"{source}: cannot read {path.name} ({error}); check its path and contents") from None
    require(isinstance(table, dict), f"{source}: {path.name} must hold names with their values")
    return table


def read_stored_run(folder: Path, resume: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flags and the metadata of the run in `folder`. Both are empty if it holds none."""
    source = f"--run-dir {folder}"
    found = [name for name in [*RUN_FILES, "result.json"] if os.path.exists(folder / name)]
    require(resume or not found, f"{source} already holds a run; add --resume, or choose another folder")
    if not found:
        return {}, {}
    meta = read_table(folder / "meta.json", source)
    require(meta.get("format") == FORMAT, f"{source} has format {meta.get('format')}; resume it with its own script.py")
    is_ours = meta.get("script") == Path(__file__).name or Path(__file__).resolve() == folder.resolve() / "script.py"
    require(is_ours, f"{source} holds a run of {meta.get('script')}; use that script, or choose another folder")
    if found == ["meta.json"]:  # killed between its first two files
        return {}, {}
    return check_flags(read_table(folder / "args.json", source), f"{source}: "), meta


def resolve_args(words: list[str]) -> tuple[Args, dict[str, Any], dict[str, Any]]:
    """The command line wins over --config, and both over stored flags. Also returns the stored flags and metadata."""
    flags = read_command_line(words)
    repeated = {}
    if flags.get("config") is not None:
        path, source = Path(flags["config"]), f"--config {flags['config']}"
        defaults = check_flags(read_table(path, source), f"{source}: ")
        if path.suffix.lower() == ".json":  # another run's: repeat it in a new folder, on what this machine has
            repeated = {name: defaults.pop(name) for name in ["device", "compile"] if name in defaults}
            defaults |= {"run_dir": None, "resume": False}
        flags = defaults | flags
    folder, resume = flags.get("run_dir"), flags.get("resume", False)
    require(folder != "", "--run-dir is empty; name a folder")
    require(folder or not resume, "--resume needs --run-dir, the folder of the run to continue")
    stored, meta = read_stored_run(Path(folder), resume) if folder else ({}, {})
    for name, value in stored.items():
        given = flags.get(name, value)
        is_allowed = given >= value if name == "total_timesteps" else given == value or name in FREE_ON_RESUME
        require(is_allowed, f"{flag(name)} {given}: the run in {folder} has {value}; keep that, or use a new --run-dir")
    args = Args(**(repeated | stored | flags))
    # What an earlier run chose holds only where this machine allows it.
    if "device" not in flags and (args.device not in present_devices() or not args.cuda):
        args.device = "auto"
    if "compile" not in flags and args.compile and not shutil.which(compiler_name()):
        args.compile = None
    require(args.seed < 2**32, f"--seed {args.seed} is too large; choose one below {2**32}")
    require(
        0 < args.eval_frequency <= args.total_timesteps or (args.stop_return is None and args.stop_patience is None),
        "--stop-return and --stop-patience act on evaluations; set --eval-frequency between 1 and --total-timesteps",
    )
    return args, stored, meta


def show_help() -> None:
    import tyro

    registry = tyro.constructors.ConstructorRegistry()
    as_json: Any = tyro.constructors.PrimitiveConstructorSpec(1, "JSON", str, bool, lambda value: [json.dumps(value)])
    registry.primitive_rule(lambda info: as_json if info.type_origin is dict else None)
    tyro.cli(Args, args=["--help"], registry=registry)


def present_devices() -> list[str]:
    present = ["cpu", "mps"] if torch.backends.mps.is_available() else ["cpu"]
    if torch.cuda.is_available():
        present += ["cuda", *[f"cuda:{index}" for index in range(torch.cuda.device_count())]]
    return present


def compiler_name() -> str:
    return os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))


def choose_device(args: Args) -> torch.device:
    present = present_devices()
    if args.device == "auto":
        return torch.device("cuda" if PREFERS_GPU and args.cuda and "cuda" in present else "cpu")
    require(args.device in present, f"--device {args.device} is not on this machine; choose auto, {', '.join(present)}")
    require(args.cuda or args.device == "cpu", f"--no-cuda contradicts --device {args.device}; pass --device cpu")
    return torch.device(args.device)


def choose_to_compile(args: Args) -> bool:
    compiler = compiler_name()
    is_wanted = args.total_timesteps >= COMPILE_FROM_STEPS and args.device != "mps"
    if args.compile is not None:
        is_wanted = args.compile
    if is_wanted and not shutil.which(compiler):
        require(not args.compile, f"--compile needs a C++ compiler; install {compiler}, or pass --no-compile")
        say(f"No C++ compiler ({compiler}) was found, so the update runs eagerly, which is slower.")
        return False
    return is_wanted


# ---- Environments ----------------------------------------------------------------------------------------------------


def import_env_module(args: Args) -> tuple[str, str]:
    """Split `module:Id-v0`, and import the module, if one is named, so that it can register the id."""
    source = f"--env-id {args.env_id}"
    module, _, env_id = args.env_id.rpartition(":")
    if module:
        require(all(map(str.isidentifier, module.split("."))), f"{source}: write module:Id-v0, with no folder or .py")
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            raise BadInput(f"{source}: there is no module {module}; install it, or run from its folder") from None
    return module, env_id


def load_env(args: Args) -> gym.Env:
    """`gym.make`, with one line for each mistake in the flags. A fault in the environment keeps its traceback."""
    source = f"--env-id {args.env_id}"
    if "MUJOCO_GL" in os.environ or "render_mode" in args.env_kwargs:
        with contextlib.suppress(ImportError):  # torch.compile imports it, which crashes once OSMesa or EGL is loaded
            importlib.import_module("triton")
    module, env_id = import_env_module(args)
    versions = [spec for spec in gym.registry.values() if env_id in (spec.id, spec.id.rpartition("-v")[0])]
    if not versions:
        suggestion = args.env_id.removesuffix(env_id) + nearest(env_id, gym.registry)
        raise BadInput(f"{source} is not registered; did you mean {suggestion}?")
    entry_point = str(versions[-1].entry_point)
    is_gone = "mujoco_py" in entry_point or "pusher_v4" in entry_point
    require(not is_gone, f"{source} no longer runs in Gymnasium; use {versions[-1].name}-v5")
    if "mujoco" in entry_point or (module and sys.modules.get("mujoco")):
        prepare_mujoco(args)
    limit = args.env_kwargs.get("max_episode_steps", 1)
    require(isinstance(limit, int) and limit > 0, f"--env-kwargs: max_episode_steps is {limit}; make it a count")
    try:
        with warnings.catch_warnings():
            # An older version is usually chosen on purpose, and video has a check of its own.
            warnings.filterwarnings("ignore", ".*(is out of date|possible render_modes)")
            env = gym.make(env_id, **{"disable_env_checker": True, **args.env_kwargs})
    except gym.error.DependencyNotInstalled as error:
        raise BadInput(f"{source} needs a package that is missing: {error}") from None
    except TypeError as error:
        unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if unknown and unknown[1] in args.env_kwargs:
            raise BadInput(f"--env-kwargs: {env_id} takes no argument {unknown[1]!r}; leave it out") from None
        raise
    robot: Any = env.unwrapped
    if hasattr(robot, "mujoco_renderer") and not {"camera_id", "camera_name"} & set(args.env_kwargs):
        with contextlib.suppress(KeyError):  # Gymnasium's camera stands still; a runner's model has one that follows
            robot.mujoco_renderer.camera_id = robot.model.camera("track").id
    return TidySteps(env)


def prepare_mujoco(args: Args) -> None:
    require_package("mujoco", "'gymnasium[mujoco]'", f"--env-id {args.env_id}")
    is_headless = sys.platform == "linux" and not os.environ.get("DISPLAY")
    if is_headless and "MUJOCO_GL" not in os.environ and args.env_kwargs.get("render_mode") == "rgb_array":
        backends = [name.lower() for name in ["OSMesa", "EGL"] if ctypes.util.find_library(name)]
        require(backends, "video of MuJoCo with no display needs OSMesa or EGL: apt install libosmesa6")
        os.environ["MUJOCO_GL"] = backends[0]
    import mujoco

    # Left alone, MuJoCo writes its warnings to a file in the working directory.
    mujoco.set_mju_user_warning(lambda text: "deprecated" in text or warnings.warn(text, stacklevel=1))


class TidySteps(gym.Wrapper):
    """The innermost wrapper. It gives steps plain types, and adds up rewards before another can reshape them."""

    episode_return, episode_length = 0.0, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.episode_return, self.episode_length = 0.0, 0
        outcome = self.env.reset(seed=seed, options=options)
        if not isinstance(outcome, tuple) or len(outcome) != 2:
            raise gym.error.Error("its reset must return (observation, info), as Gymnasium's do")
        obs, self.latest_info = outcome
        return obs, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        # The environment's own info stays here: batching it is slow, and fails when its types vary.
        obs, reward, terminated, truncated, self.latest_info = self.env.step(action)
        reward = float(reward.item() if isinstance(reward, np.ndarray) else reward)
        if not math.isfinite(reward):
            raise FloatingPointError(f"the environment returned a reward of {reward} for the action {action}")
        self.episode_return += reward
        self.episode_length += 1
        return obs, reward, bool(terminated), bool(truncated), {}


class FlatObservations(gym.ObservationWrapper):
    """Any observation as a new float32 vector. Discrete parts become one-hot."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.space = env.observation_space
        try:
            has_fixed_size = self.space.is_np_flattenable
        except NotImplementedError:  # a space of the environment's own, such as MiniGrid's mission
            has_fixed_size = False
        require(has_fixed_size, f"--env-id: {self.space} observations have no fixed size; encode them")
        self.is_array = isinstance(self.space, gym.spaces.Box)
        self.size = gym.spaces.flatdim(self.space)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (self.size,))

    def observation(self, observation: Any) -> np.ndarray:
        numbers = observation if self.is_array else gym.spaces.flatten(self.space, observation)
        flat = np.array(numbers, np.float32).ravel()
        if flat.size != self.size:
            raise gym.error.Error(f"it returned {flat.size} numbers for {self.space}; mend its observation_space")
        if np.count_nonzero(np.isfinite(flat)) < flat.size:
            raise FloatingPointError(f"the environment returned an observation with {flat[~np.isfinite(flat)][0]}")
        return flat


class Replayable(gym.Wrapper):
    """The outermost wrapper. It seeds each episode and records its actions, so a new process can play back to here.

    Pickling would not do: MuJoCo and Atari environments unpickle, without complaint, as new ones.
    The episode before is played back too, so that there is something to compare just after a reset.
    """

    MAX_BYTES = 2**22  # an episode that never ends must not fill the memory

    def __init__(self, env: gym.Env, index: int, evaluation: bool) -> None:
        super().__init__(env)
        self.index, self.evaluation = index, evaluation
        self.action_dtype, self.action_shape = env.action_space.dtype, env.action_space.shape or ()
        self.is_discrete = isinstance(env.action_space, gym.spaces.Discrete)
        self.begin_at(seed=0, episode=0)

    def begin_at(self, seed: int, episode: int) -> None:
        """Make the next reset start this episode, with no history."""
        self.seed, self.episode, self.is_game_over = seed, episode - 1, True
        self.actions, self.last_return = bytearray(), 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if options and "recordings" in options:
            return self.replay(options["recordings"][self.index])
        if seed is not None:
            self.begin_at(seed, episode=0)
        if not self.is_game_over:
            self.obs, info = self.env.reset(options=options)
            return self.obs, info
        self.episode += 1
        self.last_actions, self.actions, self.is_game_over = self.actions, bytearray(), False
        # Hashing keeps apart the streams of all runs, environments and episodes.
        hashed = np.random.SeedSequence([self.seed, self.index, self.evaluation, self.episode]).generate_state(5) >> 1
        # A loosely written environment may draw on any of these generators, whatever its `reset` does with the seed.
        env, seeds = self.unwrapped, hashed.tolist()
        env.np_random = np.random.default_rng(seeds[0])
        seeders: list[Any] = [env.observation_space.seed, env.action_space.seed, np.random.seed, random.seed]
        for seeder, value in zip(seeders, seeds[1:], strict=True):
            seeder(value)
        self.obs, info = self.env.reset(seed=seeds[0], options=options)
        return self.obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        action = np.array(action, self.action_dtype)  # a copy, which the environment is free to change
        if len(self.actions) < self.MAX_BYTES:
            self.actions += action.tobytes()
        self.obs, reward, terminated, truncated, info = self.env.step(action.item() if self.is_discrete else action)
        if (terminated or truncated) and not info.get("game_goes_on"):  # as it does after a lost life
            self.is_game_over = True
            self.last_return = self.get_wrapper_attr("episode_return")
            info = info | {"episode": {"r": self.last_return, "l": self.get_wrapper_attr("episode_length")}}
        return self.obs, reward, terminated, truncated, info

    def recording(self) -> dict[str, Any]:
        checksum = zlib.crc32(np.asarray(gym.spaces.flatten(self.observation_space, self.obs)).tobytes())
        return {
            "seed": self.seed,
            "episode": self.episode - 1 if self.last_actions else self.episode,
            "actions": (self.last_actions + self.actions).hex(),
            "outcome": [checksum, self.last_return, self.get_wrapper_attr("episode_return")],
        }

    def replay(self, recording: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Play a recording again. If that leads somewhere else, start a new episode."""
        self.begin_at(recording["seed"], recording["episode"])
        self.reset()
        actions = np.frombuffer(bytes.fromhex(recording["actions"]), self.action_dtype)
        for action in actions.reshape(-1, *self.action_shape):
            _, _, terminated, truncated, _ = self.step(action)
            if terminated or truncated:
                self.reset()
        if self.recording() == recording:
            return self.obs, {"replayed": True}
        self.begin_at(recording["seed"], recording["episode"] + 2)
        return self.reset()


class SerialEnvs(gym.vector.SyncVectorEnv):
    """Gymnasium's, with a step that has half the overhead when observations are arrays."""

    def step(self, actions: Any) -> Any:
        if not isinstance(self.single_observation_space, gym.spaces.Box):
            return super().step(actions)
        outcomes = []
        infos: dict[str, Any] = {}
        for index, env in enumerate(self.envs):
            obs, reward, terminated, truncated, info = env.step(actions[index])
            if terminated or truncated:
                self._add_info(infos, {"final_obs": obs, "final_info": info}, index)
                obs, info = env.reset()
            if info:
                self._add_info(infos, info, index)
            outcomes.append((obs, reward, terminated, truncated))
        return *map(np.array, zip(*outcomes, strict=True)), infos


def vectorize(make_env: Callable[[], gym.Env], args: Args, evaluation: bool) -> gym.vector.VectorEnv:
    """--num-envs environments for training, or one for evaluation."""

    def build(index: int, main_process: int = os.getpid()) -> gym.Env:
        if os.getpid() != main_process:  # a signal reaches every worker, and the main process needs them to save
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            # A worker's BadInput is a copy, which pickle must find by name, or the main process waits for it forever.
            home = sys.modules.setdefault(BadInput.__module__, types.ModuleType(BadInput.__module__))
            vars(home)["BadInput"] = BadInput
        np.random.seed(args.seed)  # for an environment that draws its layout in __init__
        random.seed(args.seed)
        env = make_env()
        if not env.has_wrapper_attr("episode_return"):  # it was built without `load_env`
            env = TidySteps(env)
        if evaluation and not (env.spec and env.spec.max_episode_steps):
            env = gym.wrappers.TimeLimit(env, 27_000)  # a policy that is stuck must not hang the run
        return Replayable(env, index, evaluation)

    builders: Any = [lambda index=index: build(index) for index in range(1 if evaluation else args.num_envs)]
    mode = gym.vector.AutoresetMode.SAME_STEP
    if args.async_envs and not evaluation:
        return gym.vector.AsyncVectorEnv(builders, context="spawn", autoreset_mode=mode)
    return SerialEnvs(builders, autoreset_mode=mode)


def finished_episodes(info: dict[str, Any]) -> list[tuple[float, int]]:
    """The return and the length of each episode that a step ended."""
    if "final_info" not in info or "episode" not in info["final_info"]:
        return []
    episodes, ended = info["final_info"]["episode"], info["final_info"]["_episode"]
    return list(zip(episodes["r"][ended].tolist(), episodes["l"][ended].tolist(), strict=True))


def true_next_obs(obs: Any, info: dict[str, Any]) -> Any:
    """What each action led to. Where an episode ended, `obs` already shows the start of the next one."""
    if "final_obs" not in info:
        return obs
    if isinstance(obs, dict):
        return {
            key: true_next_obs(part, {"final_obs": [last and last[key] for last in info["final_obs"]]})
            for key, part in obs.items()
        }
    return np.stack([now if last is None else last for now, last in zip(obs, info["final_obs"], strict=True)])


# ---- Speed -----------------------------------------------------------------------------------------------------------


class Adam(nn.Module):
    """Adam (Kingma and Ba 2015) with gradient clipping. Unlike torch.optim's, it compiles into the loss's graph."""

    def __init__(
        self, weights: Iterable[Tensor], learning_rate: float, eps: float = 1e-8, betas: Iterable[float] = (0.9, 0.999)
    ) -> None:
        super().__init__()
        self.weights = [weight for weight in weights if weight.requires_grad]
        self.sizes = [weight.numel() for weight in self.weights]
        self.eps = eps
        self.learning_rate = nn.Buffer(torch.tensor(learning_rate))
        self.betas = nn.Buffer(torch.tensor(betas))
        self.steps = nn.Buffer(torch.tensor(0))
        self.mean = nn.Buffer(torch.zeros(sum(self.sizes)))
        self.mean_square = nn.Buffer(torch.zeros(sum(self.sizes)))
        self.to(self.weights[0].device)

    def minimize(self, loss: Tensor, max_grad_norm: float | None = None) -> None:
        """Take one step down the gradient of `loss`. No other weights are touched, nor their gradients computed."""
        self.step(self.gradient(loss), max_grad_norm)

    def gradient(self, loss: Tensor) -> Tensor:
        """The gradient of `loss`, as one vector."""
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, self.weights, materialize_grads=True)])

    def step(self, gradient: Tensor, max_grad_norm: float | None = None) -> None:
        with torch.no_grad():
            if max_grad_norm is not None:
                gradient = gradient / (gradient.norm() / max_grad_norm).clamp(min=1)
            self.steps.add_(1)
            # Moving averages of the gradient and its square, kept with the bias of their zero start taken out.
            shares = (1 - self.betas) / (1 - self.betas**self.steps)
            self.mean.lerp_(gradient, shares[0])
            self.mean_square.lerp_(gradient * gradient, shares[1])
            change = self.learning_rate * self.mean / (self.mean_square.sqrt() + self.eps)
            for weight, part in zip(self.weights, change.split(self.sizes), strict=True):
                weight.sub_(part.view_as(weight))


class OutputLayer(nn.Linear):
    """Stays in float32 under --bf16, which would round a value near 100 to the nearest half."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(inputs.device.type):
            return super().forward(inputs)
        with torch.autocast(inputs.device.type, enabled=False):
            return super().forward(inputs.float())


def on_arrays(module: nn.Module) -> Callable[[np.ndarray], np.ndarray]:
    """`module` as a function of float32 arrays, or uint8 images, without gradients.

    On a few observations torch spends its time on overhead, so stock layers run in NumPy, on views of their weights
    that follow every update. Anything else, subclassed or hooked, runs as itself: an edit cannot be left out.
    """
    device = next(itertools.chain(module.parameters(), module.buffers()), torch.empty(0)).device

    @torch.no_grad()
    def through_torch(inputs: np.ndarray) -> np.ndarray:
        is_image = np.ndim(inputs) > 3 and inputs.dtype == np.uint8  # as bytes, it has a quarter as far to travel
        return module(torch.as_tensor(inputs, dtype=None if is_image else torch.float32, device=device)).cpu().numpy()

    def through_layers(inputs: np.ndarray) -> np.ndarray:
        for layer in layers:
            inputs = layer(inputs)
        return inputs

    if device.type != "cpu" or module._forward_hooks or module._forward_pre_hooks:
        return through_torch
    if type(module) is nn.Sequential:
        layers = [on_arrays(layer) for layer in module]
        return through_layers
    if type(module) in (nn.Linear, OutputLayer) and module.bias is not None:
        weight, bias = module.state_dict()["weight"].numpy().T, module.state_dict()["bias"].numpy()
        return lambda inputs: inputs.dot(weight) + bias
    if vars(type(module)).get("runs_on_arrays"):
        views = {name: buffer.numpy() for name, buffer in module.named_buffers()}
        return functools.partial(type(module).forward, types.SimpleNamespace(**vars(module), **views))  # type: ignore[arg-type]
    activations: dict[type, Any] = {nn.Tanh: np.tanh, nn.ReLU: lambda inputs: np.maximum(inputs, 0)}
    return activations.get(type(module), through_torch)


def reuse_freed_memory() -> None:
    """By default glibc hands each large tensor back to the system, and the next update waits for new pages."""
    if platform.libc_ver()[0] == "glibc":
        libc, trim_threshold, mmap_max = ctypes.CDLL(None), -1, -4
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**30)


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Hold back Ctrl-C while torch compiles. If it kills a probe of the CPU, torch quietly picks other kernels."""
    with contextlib.ExitStack() as cleanup:
        if sys.platform != "win32":  # the compiler's processes inherit the mask
            earlier = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            cleanup.callback(signal.pthread_sigmask, signal.SIG_SETMASK, earlier)
        yield


# ---- Evaluation ------------------------------------------------------------------------------------------------------


def random_state() -> dict[str, Any]:
    """The state of the global generators, in types that load with weights_only=True."""
    numpy_state: Any = np.random.get_state()
    state = {"python": random.getstate(), "torch": torch.get_rng_state()}
    state["numpy"] = (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:])
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for backend in [torch.cuda, torch.mps]:
        name = backend.__name__.removeprefix("torch.")
        if name in state and backend.is_available():
            backend.set_rng_state(state[name])


def evaluate(
    agent: Agent, args: Args, episodes: int, *, first_seed: int = 0, on_step: Callable[[Any], None] | None = None
) -> list[float]:
    """The returns of the deterministic policy, one episode for each seed. Training is left exactly as it was."""
    returns = []
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(set_random_state, random_state())
        cleanup.callback(agent.train, agent.training)
        agent.eval()
        envs = cleanup.enter_context(contextlib.closing(make_envs(args, evaluation=True)))
        for seed in range(first_seed, first_seed + episodes):
            obs, info = envs.reset(seed=seed)
            state = None
            while not finished_episodes(info):
                if on_step:
                    on_step(envs)
                actions, state = agent.act(obs, state)
                obs, _, terminated, _, info = envs.step(actions)
                if np.all(terminated):  # a lost life clears the state, as in training, though the game goes on
                    state = None
            returns.append(finished_episodes(info)[0][0])
    return returns


def with_rendering(args: Args) -> Args:
    return replace(args, env_kwargs=args.env_kwargs | {"render_mode": "rgb_array"})


def require_video(args: Args) -> None:
    """Draw one frame, so that what is missing shows at the start and not at the first evaluation."""
    require_package("imageio_ffmpeg", "imageio-ffmpeg", "--capture-video")
    mend = f"--capture-video: {args.env_id} must take render_mode='rgb_array' and return an image from render()"
    try:
        with contextlib.closing(make_envs(with_rendering(args), evaluation=True)) as envs:
            envs.reset(seed=0)
            frames = envs.render()
    except gym.error.DependencyNotInstalled as error:
        raise BadInput(f"--capture-video needs a package that is missing: {error}") from None
    except (BadInput, NotImplementedError) as error:
        is_about_rendering = isinstance(error, NotImplementedError) or "render_mode" in str(error)
        raise BadInput(mend if is_about_rendering else error) from None
    require(frames and np.ndim(frames[0]) == 3, mend)


# ---- The run folder --------------------------------------------------------------------------------------------------


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write, sync, then rename: whenever the process dies, `path` is whole, either old or new."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        raise WriteFailed(f"cannot write {path} ({error.__context__ or error})") from None
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, contents: dict[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(contents, indent=2).encode() + b"\n")


def load_tensors(path: Path, complaint: str) -> Any:
    """Read a .pt file without running any code from it."""
    try:
        with zipfile.ZipFile(path) as archive:
            require(archive.testzip() is None, complaint)  # torch.load skips the checksums
        return torch.load(path, map_location="cpu", weights_only=True)
    except (PermissionError, MemoryError):
        raise
    except Exception:  # damage shows as almost any kind of error
        raise BadInput(complaint) from None


@functools.cache
def installed_packages() -> dict[str, str]:
    headers = [package.metadata for package in importlib.metadata.distributions()]
    return {header["Name"]: header["Version"] for header in reversed(headers)}  # the first on the path counts


def describe_run(words: list[str]) -> dict[str, Any]:
    """The contents of meta.json."""
    commit = None
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "-C", str(Path(__file__).parent), "rev-parse", "HEAD"]
        commit = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    gpus = [torch.cuda.get_device_name()] if torch.cuda.is_initialized() else []
    return {
        "format": FORMAT,
        "id": secrets.token_hex(4),
        "script": Path(__file__).name,
        "command": [sys.argv[0], *words],
        "git_commit": commit,
        "hardware": {"platform": platform.platform(), "cpus": os.cpu_count(), "gpus": gpus},
        "python": platform.python_version(),
        "packages": installed_packages(),
    }


class Logs:
    """metrics.jsonl, TensorBoard's event files and W&B. The files are first cut back to their `sizes` in bytes."""

    def __init__(self, folder: Path, sizes: dict[str, int], args: Args, run_id: str) -> None:
        for path in [*folder.glob("metrics.jsonl"), *folder.glob(f"events.out.tfevents.*.{run_id}")]:
            os.truncate(path, min(sizes.get(path.name, 0), path.stat().st_size))
        # Each part of a run has its own event file, since an open TensorBoard loses its place in one that was cut.
        names = ["metrics.jsonl", f"events.out.tfevents.{time.time_ns()}.{run_id}"]
        self.sizes, self.files = sizes, [(folder / name).open("ab") for name in names]
        self.events = RecordWriter(self.files[1])
        self.events.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        self.wandb: Any = None
        if args.track:
            import wandb

            place: Any = {"project": args.wandb_project_name, "entity": args.wandb_entity, "group": args.exp_name}
            try:
                self.wandb = wandb.init(**place, name=folder.resolve().name, id=run_id, resume="allow", dir=folder)
            except wandb.Error as error:
                raise WriteFailed(f"W&B refused the run ({error})") from None
            self.wandb.config.update(asdict(args), allow_val_change=True)
            self.wandb.define_metric("*", step_metric="global_step")
            self.wandb.save(glob.escape(str(folder / "script.py")), base_path=folder, policy="now")

    def write(self, step: int, seconds: float, values: dict[str, float]) -> None:
        row = {"global_step": step, "wall_seconds": round(seconds, 3), **values}
        self.files[0].write(json.dumps(row).encode() + b"\n")
        event = Event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self.events.write(event.SerializeToString())
        if self.wandb:
            self.wandb.log(row)

    def add_video(self, step: int, path: Path) -> None:
        if self.wandb:
            import wandb

            self.wandb.log({"global_step": step, "videos": wandb.Video(str(path), format="mp4")})

    def flush(self) -> None:
        for file in self.files:
            file.flush()

    def sync(self) -> dict[str, int]:
        """Put the files on disk, and return their sizes."""
        self.flush()
        for file in self.files:
            os.fsync(file.fileno())
        return self.sizes | {Path(file.name).name: os.fstat(file.fileno()).st_size for file in self.files}

    def close(self, exit_code: int) -> None:
        for file in self.files:
            with contextlib.suppress(OSError):  # on a full disk, the first error has been reported
                file.close()
        if self.wandb:
            self.wandb.finish(exit_code)


def require_wandb() -> None:
    require_package("wandb", "wandb", "--track")
    import wandb

    try:
        is_ready = wandb.setup().settings.mode in ("offline", "disabled") or wandb.login()
    except wandb.Error:
        is_ready = False
    require(is_ready, "--track needs a W&B account; run `wandb login`, or set WANDB_MODE=offline")


class Run:
    """What the training loop calls: `compile`, `start`, `keep_going`, `count_step`, `log`, `tensor` and `rng`."""

    PROGRESS = ("global_step", "evaluated_step", "scores", "best_weights", "recent_returns")  # kept in checkpoints

    def __init__(self, args: Args, stored: dict[str, Any], meta: dict[str, Any], words: list[str]) -> None:
        self.args, self.stored = args, stored
        self.device = choose_device(args)
        if self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)
        args.device = str(self.device)
        self.must_compile = args.compile
        args.compile = choose_to_compile(args)
        if args.capture_video:
            require_video(args)
        if args.track:
            require_wandb()
        torch.set_num_threads(args.num_threads)
        threadpoolctl.threadpool_limits(args.num_threads, "blas")
        torch.backends.cudnn.deterministic = args.torch_deterministic
        torch.backends.cudnn.benchmark = not args.torch_deterministic
        torch.manual_seed(args.seed)
        self.rng = np.random.default_rng(args.seed)

        self.words, self.meta = words, meta
        self.cleanup = contextlib.ExitStack()
        self.logs: Logs
        self.signal = 0  # the number of the signal that asked for a stop
        self.signalled_at = 0.0
        self.global_step = self.evaluated_step = self.saved_step = 0
        self.scores: list[float] = []  # the mean return of each periodic evaluation
        self.best_weights: dict[str, Tensor] | None = None
        self.recent_returns: list[float] = []
        self.earlier_seconds = 0.0
        self.replayed: Any = False  # for each environment, whether a resume has put it back in mid-episode

    def tensor(self, data: Any) -> Tensor:
        """`data` on the run's device, with floats as float32."""
        array = np.asarray(data)
        return torch.as_tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else None, device=self.device)

    def compile(self, function: Callable[..., dict[str, Tensor]]) -> Callable[..., dict[str, Tensor]]:
        """An update, as --compile and --bf16 ask for it."""
        args, on_cuda = self.args, self.device.type == "cuda"
        if args.bf16:  # a cached bfloat16 copy of a weight would miss the optimizer's step
            function = torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)(function)
        if not args.compile:
            return function
        importlib.import_module("torch._dynamo").config.trace_autograd_ops = True  # gradients join the graph
        if not on_cuda:  # or it warns that a CPU run has no CUDA
            logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
        options: Any = {"cpp_wrapper": self.device.type == "cpu", "triton.cudagraphs": on_cuda, "compile_threads": 1}
        options |= {"deterministic": args.torch_deterministic, "cpp.use_decompose_tanh": True}  # a faster tanh
        compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)
        calls = itertools.count()

        def update(*inputs: Any) -> dict[str, Tensor]:
            if not args.compile:
                return function(*inputs)
            try:
                with signals_held() if next(calls) == 0 else contextlib.nullcontext():
                    if not on_cuda:
                        return compiled(*inputs)
                    torch.compiler.cudagraph_mark_step_begin()
                    return {tag: value.clone() for tag, value in compiled(*inputs).items()}  # replays overwrite them
            except torch._dynamo.exc.TorchDynamoException as error:
                if self.must_compile or self.signal:
                    error.add_note("The update failed to compile; --no-compile runs it as plain Python.")
                    raise
                say(f"The update failed to compile ({str(error).splitlines()[0]}), so it runs eagerly.")
            args.compile = False
            if hasattr(self, "folder"):  # of several ranks, only one has it
                write_json(self.folder / "args.json", asdict(args))
            return function(*inputs)

        return update

    def start(self, envs: Any, **pieces: Any) -> Any:
        """Open the folder, restore its checkpoint if it has one, and return the observations to go on from.

        `pieces`, one of them named `agent`, have `state_dict` and `load_state_dict` methods.
        """
        args = self.args
        self.envs, self.pieces, self.agent = envs, pieces, pieces["agent"]
        self.num_envs = envs.num_envs
        self.cleanup.callback(envs.close)
        self.meta = self.meta or describe_run(self.words)
        name = f"{args.env_id}__{args.exp_name}__{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}-{self.meta['id']}"
        self.folder = Path(args.run_dir or Path("runs", re.sub(r"[^\w.-]", "-", name)))
        if args.init_from is not None and not os.path.exists(self.folder / "checkpoint.pt"):
            self.load_initial_weights(Path(args.init_from))
        try:
            obs, _ = envs.reset(seed=args.seed)
        except gym.error.Error as error:
            raise BadInput(f"--env-id {args.env_id}: {error}") from None
        self.require_plain_pieces()
        self.claim_folder()
        log_sizes: dict[str, int] = {}
        if (self.folder / "checkpoint.pt").exists() or self.meta.get("has_checkpoint"):
            obs, log_sizes = self.restore()
        reuse_freed_memory()  # only now, since the memory that a checkpoint was read into must go back
        for number in STOP_SIGNALS:
            self.cleanup.callback(signal.signal, number, signal.signal(number, self.on_signal))

        args.run_dir = str(self.folder)
        (self.folder / "result.json").unlink(missing_ok=True)
        write_json(self.folder / "meta.json", self.meta)
        write_json(self.folder / "args.json", asdict(args))
        self.save_source()
        self.save_weights()
        self.logs = Logs(self.folder, log_sizes, args, self.meta["id"])
        mode = "compiled (the first update takes a while)" if args.compile else "eager"
        say(f"Training on {args.env_id} in {self.folder}: {self.device}, {mode}.")
        self.started = self.saved_at = self.shown_at = self.announced_at = time.monotonic()
        self.announced_step = self.global_step
        self.bar = tqdm(total=args.total_timesteps, initial=self.global_step, unit="step", disable=None, leave=False)
        self.cleanup.callback(self.bar.close)
        return obs

    def load_initial_weights(self, path: Path) -> None:
        path = path / "model.pt" if path.is_dir() else path
        weights = load_tensors(path, f"--init-from: {path} is missing or damaged; name a model.pt or a run folder")
        try:
            self.agent.load_state_dict(weights)
        except (RuntimeError, TypeError):
            raise BadInput(f"--init-from: {path} fits another agent; use weights of this script and task") from None

    def require_plain_pieces(self) -> None:
        """Find out now, and not at a resume, if a checkpoint could not be read back."""
        for name, piece in self.pieces.items():
            torch.save(piece.state_dict(), trial := io.BytesIO())
            trial.seek(0)
            unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(trial)
            require(not unsafe, f"run.start: the state_dict of {name} may hold tensors and plain values, not {unsafe}")

    def claim_folder(self) -> None:
        source = f"--run-dir {self.folder}"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.cleanup.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0))  # dies with the process
        except filelock.Timeout:
            raise BadInput(f"{source} is in use by another process; stop it, or choose another folder") from None
        except OSError as error:
            raise BadInput(f"{source} cannot be written ({error.strerror}); choose another folder") from None
        stored, _ = read_stored_run(self.folder, self.args.resume)
        require(stored == self.stored, f"{source} was changed by another process just now; try again")

    def restore(self) -> tuple[Any, dict[str, int]]:
        """Load the checkpoint. Returns the observations, and the sizes that the logs had."""
        path = self.folder / "checkpoint.pt"
        mend = f"restore it from a backup, or start a new run with --init-from {self.folder}"
        checkpoint = load_tensors(path, f"--resume: {path} is missing or damaged; {mend}")
        is_ours = isinstance(checkpoint, dict) and checkpoint.get("id") == self.meta["id"]
        require(is_ours, f"--resume: {path} belongs to another run; {mend}")
        try:
            for name, piece in self.pieces.items():
                piece.load_state_dict(checkpoint["pieces"][name])
        except (KeyError, RuntimeError, ValueError):
            raise BadInput(f"--resume: {path} does not fit this {name}; resume with the run's own script.py") from None
        for name in self.PROGRESS:
            setattr(self, name, checkpoint[name])
        self.earlier_seconds, self.saved_step = checkpoint["wall_seconds"], self.global_step
        obs, info = self.envs.reset(options={"recordings": checkpoint["recordings"]})
        set_random_state(checkpoint["random_state"])
        self.rng.bit_generator.state = checkpoint["rng"]
        say(f"Resuming from step {self.global_step:,}.")
        self.replayed = info.get("replayed", False)
        if not np.all(self.replayed):
            say("The environment could not be replayed, so episodes restart: the learner is whole, but not bit-exact.")
        return obs, checkpoint["log_sizes"]

    def save_source(self) -> None:
        path = self.folder / "script.py"
        if path.exists() and path.read_bytes() != SOURCE:
            earlier = self.folder / f"script-before-{self.global_step}.py"
            say(f"The script has changed since this run last ran; its earlier text is kept as {earlier.name}.")
            if not earlier.exists():
                shutil.copy(path, earlier)
        with replacing(path) as file:
            file.write(SOURCE)

    def on_signal(self, number: int, _frame: Any) -> None:
        """Ask `keep_going` to save and stop. A second Ctrl-C, a moment later, does not wait for that."""
        if self.signal and number == signal.SIGINT and time.monotonic() > self.signalled_at + 1:
            raise KeyboardInterrupt
        if not self.signal and number == signal.SIGINT and sys.stderr.isatty():
            os.write(2, b"\nSaving. A second Ctrl-C would leave without it.\n")
        self.signal, self.signalled_at = number, time.monotonic()

    def stop_if_asked(self, _envs: Any = None) -> None:
        if self.signal:
            raise InterruptedError

    def keep_going(self, steps: int) -> bool:
        """Whether to play `steps` more. Between iterations the state is whole, so this is where it is saved."""
        args = self.args
        if self.is_evaluation_due(self.global_step):
            with contextlib.suppress(InterruptedError):  # a resumed run does it again
                self.evaluate_periodically()
        now = time.monotonic()
        is_over = self.global_step + steps > args.total_timesteps or self.reason_to_stop()
        if is_over or self.signal or now > self.saved_at + 60 * args.checkpoint_minutes:
            self.save_checkpoint()
        self.stop_if_asked()
        if now > self.shown_at + 0.2:
            self.show_progress(now)
        return not is_over

    def is_evaluation_due(self, step: int) -> bool:
        period = self.args.eval_frequency
        return period > 0 and step // period > self.evaluated_step // period

    def reason_to_stop(self) -> str:
        args, scores = self.args, self.scores
        if scores and args.stop_return is not None and scores[-1] >= args.stop_return:
            return f"the evaluation reached --stop-return {args.stop_return:g}"
        if scores and args.stop_patience and len(scores) - 1 - scores.index(max(scores)) >= args.stop_patience:
            return f"no new best within --stop-patience {args.stop_patience}"
        return ""

    def count_step(self, info: dict[str, Any]) -> None:
        """Count one step of all environments, and log each episode that it ended."""
        self.global_step += self.num_envs
        for score, length in finished_episodes(info):
            self.recent_returns = [*self.recent_returns[-19:], score]
            self.write({"charts/episodic_return": score, "charts/episodic_length": length})

    def log(self, metrics: dict[str, Any]) -> None:
        """Log numbers or one-element tensors, with the speed. One that is not finite stops the run."""
        values = {tag: float(value) for tag, value in metrics.items()}
        for tag, value in values.items():
            if not math.isfinite(value):
                raise FloatingPointError(f"{tag} is {value}")
        self.write(values | {"charts/SPS": round(self.global_step / max(self.seconds(), 1e-3))})

    def write(self, values: dict[str, float]) -> None:
        self.logs.write(self.global_step, self.seconds(), values)

    def seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self.started

    def show_progress(self, now: float) -> None:
        """A bar on a terminal; elsewhere, a line for each tenth of the run."""
        self.shown_at, step, total = now, self.global_step, self.args.total_timesteps
        self.logs.flush()
        recent = f"return {np.mean(self.recent_returns):.1f}" if self.recent_returns else "no episode has ended"
        self.bar.set_postfix_str(recent, refresh=False)
        self.bar.update(step - self.bar.n)
        if self.bar.disable and 10 * step // total > 10 * self.announced_step // total:
            speed = (step - self.announced_step) / (now - self.announced_at)
            self.announced_step, self.announced_at = step, now
            time_left = tqdm.format_interval((total - step) / speed)
            say(f"step {step:,} of {total:,}: {recent}, {speed:,.0f} steps/s, {time_left} left")

    def evaluate_periodically(self) -> None:
        # These seeds choose best.pt, so the final scores use others.
        returns = evaluate(self.agent, self.args, self.args.eval_episodes, first_seed=10**6, on_step=self.stop_if_asked)
        if self.args.capture_video and math.log2(len(self.scores) + 1).is_integer():  # evaluations 1, 2, 4, 8, ...
            self.film_episode()
        score = float(np.mean(returns))
        if score >= max(self.scores, default=-math.inf):
            self.best_weights = self.weights()
        self.scores.append(score)
        self.evaluated_step = self.global_step
        self.write({"eval/mean_return": score})
        self.save_weights()

    def film_episode(self) -> None:
        import imageio_ffmpeg

        path = self.folder / "videos" / f"step-{self.global_step}.mp4"
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(".partial")
        writer: Any = None
        frame_count = itertools.count()

        def add_frame(envs: Any) -> None:
            nonlocal writer
            self.stop_if_asked()
            if next(frame_count) >= 2000:  # rendering can be a thousand times slower than stepping
                return
            frame = np.ascontiguousarray(np.asarray(envs.render()[0])[..., :3], np.uint8)
            if writer is None:
                size, fps = frame.shape[1::-1], envs.metadata.get("render_fps") or 30
                options = {"macro_block_size": 2, "ffmpeg_log_level": "error", "output_params": ["-f", "mp4"]}
                writer = imageio_ffmpeg.write_frames(str(partial.resolve()), size, fps=fps, **options)
                cleanup.callback(writer.close)
                writer.send(None)
            writer.send(frame)

        self.cleanup.callback(partial.unlink, missing_ok=True)
        with contextlib.ExitStack() as cleanup:
            evaluate(self.agent, with_rendering(self.args), 1, on_step=add_frame)
        partial.replace(path)
        self.logs.add_video(self.global_step, path)

    def weights(self) -> dict[str, Tensor]:
        """A copy of the agent's weights on the CPU. Weights that have diverged stop the run before they are saved."""
        weights = {name: weight.to("cpu", copy=True) for name, weight in self.agent.state_dict().items()}
        for name, weight in weights.items():
            if not weight.isfinite().all():
                raise FloatingPointError(f"the agent's {name} holds {weight[~weight.isfinite()][0]}")
        return weights

    def save_weights(self) -> None:
        for name, weights in [("model.pt", self.weights()), ("best.pt", self.best_weights)]:
            if weights is None:
                (self.folder / name).unlink(missing_ok=True)  # from after the checkpoint that was resumed
            elif self.args.save_model:
                with replacing(self.folder / name) as file:
                    torch.save(weights, file)

    def save_checkpoint(self) -> None:
        self.save_weights()
        checkpoint = {name: getattr(self, name) for name in self.PROGRESS} | {
            "id": self.meta["id"],
            "wall_seconds": self.seconds(),
            "pieces": {name: piece.state_dict() for name, piece in self.pieces.items()},
            "recordings": self.envs.unwrapped.call("recording"),
            "random_state": random_state(),
            "rng": self.rng.bit_generator.state,
            "log_sizes": self.logs.sync(),
        }
        with replacing(self.folder / "checkpoint.pt") as file:
            torch.save(checkpoint, file)
        if not self.meta.get("has_checkpoint"):  # from now on, a resume that finds none must not start over
            self.meta["has_checkpoint"] = True
            write_json(self.folder / "meta.json", self.meta)
        self.saved_at, self.saved_step = time.monotonic(), self.global_step

    def finish(self) -> None:
        """Score the last weights and the best ones, write result.json, and say what to run next."""
        args = self.args
        self.bar.close()
        if reason := self.reason_to_stop():
            say(f"Stopped early: {reason}.")
        elif self.is_evaluation_due(args.total_timesteps):  # the last rollout ended just short of it
            self.evaluate_periodically()
        returns = evaluate(self.agent, args, args.eval_episodes, on_step=self.stop_if_asked)
        result = {"global_step": self.global_step, "wall_seconds": self.seconds(), "eval_returns": returns}
        for score in returns:
            self.write({"eval/episodic_return": score})
        if args.capture_video:
            self.film_episode()
        if self.best_weights is not None and args.save_model:
            self.agent.load_state_dict(self.best_weights)
            result["best_eval_returns"] = evaluate(self.agent, args, args.eval_episodes, on_step=self.stop_if_asked)
        self.logs.sync()
        write_json(self.folder / "result.json", result)
        report(args, result)


def resume_command(folder: Any) -> str:
    ranks = os.environ.get("LOCAL_WORLD_SIZE")  # set by torchrun
    launcher = ["torchrun", "--nproc-per-node", ranks] if ranks else ["python"]
    return shlex.join([*launcher, sys.argv[0], "--run-dir", str(folder), "--resume"])


def report(args: Args, result: dict[str, Any]) -> None:
    say(f"Finished at step {result['global_step']:,}, after {tqdm.format_interval(result['wall_seconds'])}.")
    for label, key in [("Final", "eval_returns"), ("Best", "best_eval_returns")]:
        if returns := result.get(key):
            say(f"{label} weights: return {np.mean(returns):.1f} +/- {np.std(returns):.1f} in {len(returns)} episodes")
    say(f"Run folder:     {args.run_dir}")
    say(f"See the curves: tensorboard --logdir {shlex.quote(str(args.run_dir))}")
    if args.save_model and shutil.which("cleanrl"):
        say(f"Watch it play:  cleanrl enjoy {shlex.quote(str(args.run_dir))}")
    lifted = "".join(f" {flag(name)} None" for name in GOALS[1:] if getattr(args, name) is not None)
    say(f"Train further:  {resume_command(args.run_dir)} --total-timesteps {2 * args.total_timesteps}{lifted}")


def main(words: list[str] | None = None) -> int:
    """Train as the flags say. Returns 0 when finished, 2 on bad input, 128 + n after signal n, and 1 otherwise."""
    words = sys.argv[1:] if words is None else words
    if "--help" in words or "-h" in words:
        show_help()
    run, status, message = None, 1, ""
    try:
        args, stored, meta = resolve_args(words)
        result_path = Path(args.run_dir or "", "result.json")
        has_same_goal = stored and all(stored.get(name) == getattr(args, name) for name in GOALS)
        if has_same_goal and result_path.exists():
            report(args, read_table(result_path, f"--run-dir {args.run_dir}"))
            return 0
        run = Run(args, stored, meta, words)
        train(args, run)
        run.finish()
        status = 0
    except BadInput as error:
        status, message = 2, f"error: {error}"
    except (Exception, KeyboardInterrupt) as error:
        step, saved = (run.global_step, run.saved_step) if run else (0, 0)
        kept = f"The last checkpoint is at step {saved:,}." if saved else "No checkpoint had been saved."
        if isinstance(error, KeyboardInterrupt) or (run and run.signal):
            status = 128 + (run.signal if run and run.signal else signal.SIGINT)
            # The signal may also have killed a compiler or a simulator.
            side_effect = "" if isinstance(error, KeyboardInterrupt | InterruptedError) else f" ({error!r:.200})"
            message = f"Stopped at step {step:,}{side_effect}. {kept}"
        elif isinstance(error, FloatingPointError | WriteFailed) or getattr(error, "errno", 0) in DISK_FULL:
            message = f"error: stopped after step {step:,}: {error}. {kept}"
        else:
            raise
        if status != 1 and run and run.args.run_dir:
            message += f" To continue: {resume_command(run.args.run_dir)}"
    finally:
        if run:
            if hasattr(run, "logs"):
                run.logs.close(status)
            if status:  # workers ignore gentler signals, and may be in mid-step
                for worker in multiprocessing.active_children():
                    worker.kill()
            with contextlib.suppress(*([OSError, EOFError] if status else [])):
                run.cleanup.close()
    if message:
        say(message.replace("\n", " "), is_error=True)
    return status


if __name__ == "__main__":
    sys.exit(main())

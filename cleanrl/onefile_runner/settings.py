"""Settles what a run will do. Typed flags win over --config, and both over the flags of the run that is resumed."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .budget import require_learning
from .errors import BadInput, flag, require
from .flags import check_flags, read_table
from .folder import read_stored_run
from .machine import has_compiler, present_devices
from .script import Script

GOALS = ["total_timesteps", "stop_return", "stop_patience"]
# These say when a run ends, and where and how it executes. A resumed run may change no other flag.
FREE_ON_RESUME = {
    *GOALS,
    *("run_dir", "resume", "config", "checkpoint_minutes", "capture_video"),
    *("track", "wandb_project_name", "wandb_entity", "device", "cuda", "num_threads", "async_envs", "compile"),
    *("device_ids", "backend"),
}


@dataclass
class Settings:
    args: Any  # the script's `Args`
    stored: dict[str, Any]  # the flags of the run that is resumed; empty for a new one
    meta: dict[str, Any]  # its meta.json
    must_compile: bool  # --compile was asked for, so a failure to compile is an error
    is_accelerated: bool  # false under --no-compile, but true for a run that is only too short to compile

    def has_same_goal(self) -> bool:
        return bool(self.stored) and all(self.stored.get(name) == getattr(self.args, name) for name in GOALS)


def settle(script: Script, flags: dict[str, Any]) -> Settings:
    repeated: dict[str, Any] = {}
    repeated_meta: dict[str, Any] = {}
    if flags.get("config") is not None:
        path, source = Path(flags["config"]), f"--config {flags['config']}"
        defaults = check_flags(script.Args, read_table(path, source), f"{source}: ")
        if path.suffix.lower() == ".json":  # another run's: repeat it in a new folder, on what this machine has
            repeated = {name: defaults.pop(name) for name in ["device", "compile"] if name in defaults}
            defaults |= {"run_dir": None, "resume": False}
            if path.name == "args.json" and path.with_name("meta.json").exists():
                repeated_meta = read_table(path.with_name("meta.json"), source)
        flags = defaults | flags

    folder, resume = flags.get("run_dir"), flags.get("resume", False)
    require(folder != "", "--run-dir is empty; name a folder")
    require(folder or not resume, "--resume needs --run-dir, the folder of the run to continue")
    stored, meta = read_stored_run(Path(folder), script, resume) if folder else ({}, {})
    for name, value in stored.items():
        given = flags.get(name, value)
        is_allowed = given >= value if name == "total_timesteps" else given == value or name in FREE_ON_RESUME
        require(is_allowed, f"{flag(name)} {given}: the run in {folder} has {value}; keep that, or use a new --run-dir")

    args = script.Args(**(repeated | stored | flags))
    is_accelerated = args.compile is not False
    if "compile" not in flags:
        is_accelerated = (meta or repeated_meta).get("accelerated", is_accelerated)
        if args.compile and not has_compiler():  # what an earlier run chose holds only where this machine allows it
            args.compile = None
    if "device" not in flags and (args.device not in present_devices() or not args.cuda):
        args.device = "auto"
    require_sense(args)
    return Settings(args, stored, meta, must_compile=bool(flags.get("compile")), is_accelerated=is_accelerated)


def require_sense(args: Any) -> None:
    require(args.seed < 2**32, f"--seed {args.seed} is too large; choose one below {2**32}")
    require(
        0 < args.eval_frequency <= args.total_timesteps or (args.stop_return is None and args.stop_patience is None),
        "--stop-return and --stop-patience act on evaluations; set --eval-frequency between 1 and --total-timesteps",
    )
    try:
        json.dumps(args.env_kwargs)
    except TypeError as error:  # only a call from Python can get here
        raise BadInput(f"--env-kwargs must be JSON, which args.json can keep ({error})") from None
    require_learning(args)

"""Turns the command line into runs.

A variant is one command at one point of the grid. Its folder is named after a hash of its flags and of the files that
they name, so a changed command, script or config can never land on an earlier run. Runs execute a frozen copy of the
script and the config, so an edit cannot reach those that are still waiting either.
"""

import argparse
import hashlib
import itertools
import json
import os
import re
import shlex
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cleanrl.tools.errors import BadInput
from cleanrl.tools.launch import parse_command, script_of
from cleanrl.tools.sweep import torchrun
from cleanrl.tools.sweep.memory import estimate_memory_gb

SET_BY_SWEEP = {"seed": "--start-seed and --num-seeds", "run-dir": "--output-dir", "resume": "--output-dir"}
MOST_RUNS = 100_000  # more than this is a slip of the finger

Flags = dict[str, list[str]]  # name -> the flag as the script gets it, then its values


@dataclass(frozen=True)
class Run:
    """All that is needed to start a run on any machine that has the frozen files."""

    name: str  # its folder, within the sweep's
    launcher: list[str]  # the words before the script
    script: str  # the frozen copies, within the sweep's folder
    config: str | None
    flags: list[str]
    import_path: str  # where the original script lies, since it may import its neighbours

    def words(self, root: Path) -> list[str]:
        config = [f"--config={root / self.config}"] if self.config else []
        place = [f"--run-dir={root / self.name}", "--resume"]
        return [*self.launcher, str(root / self.script), *self.flags, *config, *place]


class Variant:
    def __init__(self, launcher: list[str], script: Path, flags: Flags) -> None:
        self.launcher, self.script, self.flags = launcher, script, flags
        self.ranks = torchrun.count_ranks(launcher)
        self.files = {script.name: read_input(script, "--command")}
        self.config = Path(self.value("config")) if "config" in flags else None
        self.settings: dict[str, Any] = {}  # the flags' values, with those from the config
        named = flags.copy()
        if self.config:
            self.files[self.config.name] = read_input(self.config, "--config")
            self.settings = read_config(self.config, self.files[self.config.name])
            named["config"] = ["--config", self.config.name]  # its contents count, and not its place
        self.settings |= {name: self.value(name) for name in flags}

        contents = list(self.files.values())
        if self.settings.get("init-from") not in (None, "None"):
            weights = Path(str(self.settings["init-from"]))
            contents.append(read_input(weights / "model.pt" if weights.is_dir() else weights, "--init-from"))
        identity = [launcher, sorted(named.values()), [hashlib.sha256(data).hexdigest() for data in contents]]
        parts = ["=".join(words).removeprefix("--") for words in sorted(named.values())]
        self.label = slug("_".join([script.stem, *parts]))
        self.folder = f"{self.label}-{short_hash(identity)}"

    def value(self, name: str) -> str:
        spelling, *values = self.flags[name]
        return values[0] if values else str(not spelling.startswith("--no-"))

    def command(self) -> str:
        return shlex.join([*self.launcher, str(self.script), *itertools.chain(*self.flags.values())])

    def is_on(self, switch: str) -> bool:
        return str(self.settings.get(switch)).lower() in ("true", "1", "yes", "on")

    def cores(self) -> int:
        """How many cores a run keeps busy, as far as its flags tell."""
        names = ["num-threads", "num-envs", "local-num-envs"] if self.is_on("async-envs") else ["num-threads"]
        counts = [str(self.settings.get(name)) for name in names]
        return self.ranks * max([1, *(int(count) for count in counts if count.isdecimal())])

    def memory_gb(self) -> int:
        """How much memory a run needs, or 0 if its flags show no great need."""
        return self.ranks * estimate_memory_gb(self.files[self.script.name], self.settings)

    def run(self, env_id: str | None, seed: int, tracking: list[str]) -> Run:
        flags = [word for name, words in self.flags.items() if name != "config" for word in spelled_out(words)]
        flags += [f"--env-id={env_id}"] if env_id else []
        environment = env_id or "default"
        if slug(environment) != environment:  # ALE/Pong-v5 and ALE-Pong-v5 must not share a folder
            environment = f"{slug(environment)}-{short_hash(environment)}"
        return Run(
            name=f"{self.folder}/{environment}-seed-{seed}",
            launcher=torchrun.as_started(self.launcher),
            script=f"{self.folder}/source/{self.script.name}",
            config=f"{self.folder}/source/{self.config.name}" if self.config else None,
            flags=[*flags, f"--seed={seed}", *tracking],
            import_path=str(self.script.resolve().parent),
        )

    def freeze(self, root: Path) -> None:
        source = root / self.folder / "source"
        source.mkdir(parents=True, exist_ok=True)
        for name, contents in self.files.items():
            if not (source / name).is_file() or (source / name).read_bytes() != contents:
                replace_file(source / name, contents)
                (source / name).chmod(0o444)  # tracebacks point here, but edits belong in the original
        if not (source / "command.txt").exists():
            replace_file(source / "command.txt", self.command().encode(errors="replace") + b"\n")


@dataclass(frozen=True)
class Plan:
    variants: dict[str, Variant]  # by folder
    runs: list[Run]
    cores_per_run: int
    ranks_per_run: int
    memory_gb: int  # of each run; 0 if nothing is known

    def variant_of(self, run: Run) -> Variant:
        return self.variants[run.name.partition("/")[0]]


def slug(text: str) -> str:
    """Text made fit to name a folder."""
    return re.sub(r"[^\w.=-]+", "-", text, flags=re.ASCII)[:100].strip(".-")


def short_hash(contents: Any) -> str:
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:10]


def replace_file(path: Path, contents: bytes) -> None:
    """Write so that a reader sees the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.write_bytes(contents)
    partial.replace(path)


def read_input(path: Path, flag: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BadInput(f"{flag}: cannot read {path} ({error.strerror}); check the path") from None


def read_config(path: Path, contents: bytes) -> dict[str, Any]:
    try:
        text = contents.decode(json.detect_encoding(contents))
        table = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
        return {name.replace("_", "-"): value for name, value in table.items()}
    except (ValueError, AttributeError) as error:
        raise BadInput(f"--config: {path} is not a table of flags ({error}); mend it") from None


def read_flags(words: list[str]) -> Flags:
    """Group words by flag, so that spelling and order do not count. As in the scripts, the last of a name wins."""
    flags: Flags = {}
    latest: list[str] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name = name.replace("_", "-")
            latest = flags[name.removeprefix("no-")] = [f"--{name}", value] if equals else [f"--{name}"]
        elif len(latest) == 1 or (latest and latest[-1].isdecimal() and word.isdecimal()):  # as in --device-ids 0 1
            latest.append(word)
        else:
            raise BadInput(f"--command: {word!r} belongs to no flag; no shell runs it, so give only a script and flags")
    return flags


def spelled_out(flag: list[str]) -> list[str]:
    """A value that starts with a dash is joined to its flag, lest it be taken for another."""
    return ["=".join(flag)] if flag[-1].startswith("-") else flag


def grid_points(grid: list[list[str]]) -> list[Flags]:
    axes: dict[str, list[str]] = {}
    for name, *values in grid:
        if not values or not re.fullmatch(r"\w[\w-]*", name):
            raise BadInput(f"--grid {name}: give a flag's name and then its values, as in --grid gamma 0.9 0.99")
        axes.setdefault(name.replace("_", "-"), []).extend(values)
    if "env-id" in axes:
        raise BadInput("--grid env-id: list environments with --env-ids")
    points = itertools.product(*axes.values())
    return [{name: [f"--{name}", value] for name, value in zip(axes, point, strict=True)} for point in points]


def split_command(text: str, further: list[str]) -> tuple[list[str], Path, Flags]:
    """The words before the script, the script, and its flags."""
    words = parse_command(text)
    script = script_of(words)
    if script is None:
        raise BadInput(f"--command {text!r} names no .py file; write it, in quotes, like 'python cleanrl/ppo.py'")
    position = [Path(word) for word in words].index(script)
    return words[:position] or ["python"], script, read_flags([*words[position + 1 :], *further])


def take_env_ids(flags: Flags, listed: list[str] | None) -> list[str]:
    """The environments that --env-ids lists, or else the command's own, which is taken out of `flags`."""
    own = flags.pop("env-id", [""])[1:]
    if own and listed:
        raise BadInput("both --env-ids and the command's --env-id are given; leave one out")
    if "" in (listed or own):
        raise BadInput(f"{'--env-ids' if listed else '--env-id'} holds an empty id; leave it out")
    return listed or own


def tracking_flags(options: argparse.Namespace) -> list[str]:
    """These change where a run is logged and not what it learns, so they are no part of its name."""
    values = {"--wandb-project-name": options.wandb_project_name, "--wandb-entity": options.wandb_entity}
    return ["--track", *(f"{flag}={value}" for flag, value in values.items() if value)] if options.track else []


def make_plan(options: argparse.Namespace) -> Plan:
    variants: dict[str, Variant] = {}
    pairs: list[tuple[Variant, str | None]] = []
    for text in options.command:
        launcher, script, flags = split_command(text, options.script_flags)
        env_ids = take_env_ids(flags, options.env_ids)
        for point in grid_points(options.grid or []):
            for name in SET_BY_SWEEP.keys() & (flags | point).keys():
                raise BadInput(f"the sweep sets each run's --{name}; leave it out, and use {SET_BY_SWEEP[name]}")
            variant = Variant(launcher, script, flags | point)
            variants[variant.folder] = variant
            pairs += [(variant, env_id) for env_id in env_ids] or [(variant, None)]

    if len(pairs) * options.num_seeds > MOST_RUNS:
        raise BadInput(f"this makes {len(pairs) * options.num_seeds:,} runs; split it into sweeps of {MOST_RUNS:,}")
    # Seed by seed, so that a sweep that is cut short still compares everything.
    seeds = range(options.start_seed, options.start_seed + options.num_seeds)
    runs = [variant.run(env_id, seed, tracking_flags(options)) for seed in seeds for variant, env_id in pairs]
    cores = options.cores_per_run or max(variant.cores() for variant in variants.values())
    ranks = max(variant.ranks for variant in variants.values())
    memory_gb = options.memory_gb or max(variant.memory_gb() for variant in variants.values())
    return Plan(variants, list({run.name: run for run in runs}.values()), cores, ranks, memory_gb)

"""What the user sees: the plan, the progress, and the results."""

import shlex
import statistics
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from tqdm import tqdm

from cleanrl.tools.run_folder import read_json
from cleanrl.tools.sweep import state, upgrade
from cleanrl.tools.sweep.plan import Plan

STATES = ["finished", "failed", "stopped", "running", "queued", "new"]


def tally(states: Iterable[str]) -> str:
    counts = Counter(states)
    return ", ".join(f"{counts[word]:,} {word}" for word in STATES if counts[word])


def overview(states: dict[str, str]) -> str:
    return f"{len(states):,} run{'' if len(states) == 1 else 's'}: {tally(states.values())}."


def score_of(folder: Path) -> float | None:
    returns = read_json(folder / "result.json").get("eval_returns")
    return statistics.fmean(returns) if returns else None


def show_changes(plan: Plan, root: Path) -> None:
    """Explain why a command that was typed before starts from nothing, or runs a script other than today's."""
    others = {path.name.rpartition("-")[0]: path.name for path in root.glob("*-*") if path.name not in plan.variants}
    for variant in plan.variants.values():
        if variant.runs_an_earlier_release:
            print(upgrade.notice(variant))
        elif variant.label in others and not (root / variant.folder).exists():
            earlier = others[variant.label]
            print(f"The script, a file or a flag has changed since {earlier}; new runs go to {variant.folder}.")


def show_plan(plan: Plan, root: Path, states: dict[str, str]) -> None:
    """Lines that a shell would take: a comment for each run, and the command of each that has work to do."""
    for run in plan.runs:
        print(f"# {states[run.name]}: {run.name}")
        if states[run.name] != "finished":
            print(shlex.join(run.words(root)))
    print(f"# {overview(states)} This was a dry run, and nothing was written.")


class Progress:
    """A line as each run ends. In between, a bar on a terminal, and elsewhere a line a minute."""

    def __init__(self, root: Path, names: Iterable[str]) -> None:
        self.root, self.left = root, set(names)
        self.total = len(self.left)
        layout = "{percentage:3.0f}%|{bar}| {elapsed}{postfix}"
        self.bar = tqdm(total=self.total, bar_format=layout, disable=None, leave=False)
        self.drawn_at = self.printed_at = time.monotonic()

    def update(self, active: dict[str, str]) -> None:
        for name in sorted(self.left - active.keys()):
            self.left.remove(name)
            folder = self.root / name
            word = state.state_of(folder)
            detail = f": {state.failure_of(folder)}" if word == "failed" else ""
            if word == "finished" and (score := score_of(folder)) is not None:
                detail = f": return {score:.1f}"
            self.say(f"[{self.total - len(self.left)}/{self.total}] {word} {name}{detail}")
        now = time.monotonic()
        if self.left and now > self.drawn_at + 0.5:
            self.drawn_at = now
            running = [name for name in self.left if active[name] == "running"]
            done = self.total - len(self.left) + sum(state.fraction_done(self.root / name) for name in running)
            counts = tally(active[name] for name in self.left)
            self.bar.n = done
            self.bar.set_postfix_str(counts)
            if self.bar.disable and now > self.printed_at + 60:
                self.printed_at = now
                self.say(f"{done / self.total:.0%} done: {counts}")

    def say(self, line: str) -> None:
        with tqdm.external_write_mode():
            print(line, flush=True)


def show_results(root: Path, states: dict[str, str]) -> None:
    """For each variant a row an environment, and then the failures."""
    groups: dict[str, dict[str, list[str]]] = {}
    for name in states:
        variant, _, leaf = name.partition("/")
        groups.setdefault(variant, {}).setdefault(leaf.rpartition("-seed-")[0], []).append(name)
    for variant, environments in groups.items():
        rows = [("environment", "return (mean +/- sd over seeds)", "runs")]
        for environment, names in environments.items():
            scores = [score_of(root / name) for name in names if states[name] == "finished"]
            rows.append((environment, summarize(scores), tally(states[name] for name in names)))
        print(f"\n{variant}")
        width = max(len(row[0]) for row in rows)
        for environment, score, runs in rows:
            print(f"  {environment:<{width}}  {score:<{len(rows[0][1])}}  {runs}")

    failures: dict[str | None, list[str]] = {}
    for name in states:
        if states[name] == "failed":
            failures.setdefault(state.failure_of(root / name), []).append(name)
    for failure, names in failures.items():
        print(f"\n{len(names):,} failed: {failure}")
        for name in names:
            log = root / name / state.LOG
            print(f"  {log if log.exists() else log.parent}")
    print(f"\n{overview(states)}")


def summarize(scores: list[float | None]) -> str:
    known = [score for score in scores if score is not None]
    if len(known) < 2:
        return f"{known[0]:.1f}" if known else "-"
    return f"{statistics.fmean(known):.1f} +/- {statistics.stdev(known):.1f}"

"""The table of final scores and the table of comparisons, as Markdown or CSV."""

import csv
import io
import itertools
import math
import re
from typing import NamedTuple

import numpy as np

from cleanrl.tools.plot.panels import ALL_ENVIRONMENTS, Panel
from cleanrl.tools.plot.seeds import Seed
from cleanrl.tools.plot.statistics import ENOUGH_SEEDS, Estimate, estimate_improvement, estimate_iqm
from cleanrl.tools.plot.variants import Groups

TOO_FEW = "too few seeds to tell"
Cell = str | int | float


class Table(NamedTuple):
    caption: str
    columns: list[str]
    rows: list[list[Cell]]


def is_finished(seed: Seed, siblings: list[Seed]) -> bool:
    """Other libraries do not record it. Their runs count when nine tenths through their budget, or the longest run."""
    if seed.run.finished is not None:
        return seed.run.finished
    budget = str(seed.run.flags.get("total_timesteps"))
    return seed.last_step >= 0.9 * (int(budget) if budget.isdigit() else max(other.last_step for other in siblings))


class Scores(NamedTuple):
    """The final scores of one variant in one environment."""

    values: np.ndarray
    steps: list[float]
    left_out: int
    is_final: bool

    @classmethod
    def of(cls, seeds: list[Seed]) -> "Scores":
        """A half-trained run would drag its variant down, so it counts only while none has finished."""
        scored = [seed for seed in seeds if not math.isnan(seed.score)]
        finished = [seed for seed in scored if is_finished(seed, seeds)]
        counted = finished or scored
        values = np.array([seed.score for seed in counted])
        return cls(values, [seed.last_step for seed in counted], len(seeds) - len(counted), bool(finished))


def warnings_about(strata: list[Scores]) -> list[str]:
    warnings = [TOO_FEW] if min(len(scores.values) for scores in strata) < ENOUGH_SEEDS else []
    return warnings if all(scores.is_final for scores in strata) else [*warnings, "unfinished"]


def score_table(panels: list[Panel], tag: str, last: float) -> Table:
    rows: list[list[Cell]] = []
    for panel in panels:
        for variant, seeds in panel.variants.items():
            strata = [Scores.of(stratum) for stratum in seeds]
            if not all(len(scores.values) for scores in strata):
                continue
            remarks = warnings_about(strata)
            if left_out := sum(scores.left_out for scores in strata):
                remarks.append(f"{left_out} more without a final score")
            if panel.is_normalized:
                remarks.append("normalised")
            steps = [step for scores in strata for step in scores.steps]
            estimate = estimate_iqm([scores.values for scores in strata])
            rows.append([panel.title, variant, len(steps), round(np.median(steps)), *estimate, "; ".join(remarks)])
    caption = f"Final scores: each run's mean {tag} in its last {100 * last:g}% of steps, as the IQM over seeds."
    return Table(caption, ["Environment", "Variant", "Runs", "Steps", "IQM", "95% low", "95% high", "Note"], rows)


def verdict(estimate: Estimate, warnings: list[str]) -> str:
    """A probability of improvement in words."""
    if warnings:
        return "; ".join(warnings)
    if estimate.low > 0.5:
        return "higher"
    return "lower" if estimate.high < 0.5 else "no clear difference"


def comparison_table(groups: Groups, order: list[str], baseline: str | None) -> Table:
    """Each variant against the baseline or, with no baseline, against each one before it."""
    pairs = list(itertools.combinations(order, 2))
    if baseline is not None:
        pairs = [(baseline, variant) for variant in order if variant != baseline]
    scores = {(title, name): Scores.of(seeds) for title in groups for name, seeds in groups[title].items()}
    scores = {key: found for key, found in scores.items() if len(found.values)}
    rows: list[list[Cell]] = []
    for other, variant in pairs:
        shared = [title for title in groups if (title, variant) in scores and (title, other) in scores]
        scopes = [(title, [title]) for title in shared]
        if len(shared) > 1:
            scopes.append((ALL_ENVIRONMENTS if len(shared) == len(groups) else "Shared environments", shared))
        for scope, titles in scopes:
            ours, theirs = [scores[title, variant] for title in titles], [scores[title, other] for title in titles]
            estimate = estimate_improvement([found.values for found in ours], [found.values for found in theirs])
            rows.append([scope, variant, other, *estimate, verdict(estimate, warnings_about(ours + theirs))])
    caption = "Probability of improvement: the chance that a run of the variant scores higher than a run of the other."
    return Table(caption, ["Environment", "Variant", "Against", "Probability", "95% low", "95% high", "Verdict"], rows)


def printable(text: str) -> str:
    """Line breaks and control characters spelled out, since they would break a table, a terminal or an SVG file."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def markdown_cell(cell: Cell) -> str:
    if isinstance(cell, str):  # an underscore within a word has no meaning in Markdown, and reads better bare
        return re.sub(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(cell))
    if math.isnan(cell):
        return ""
    return f"{cell:,.0f}" if isinstance(cell, int) or abs(cell) >= 1000 else f"{cell:.4g}"


def to_markdown(table: Table) -> str:
    """Padded, so that it reads well in a terminal too."""
    columns = []
    for index, name in enumerate(table.columns):
        cells = [name, *(markdown_cell(row[index]) for row in table.rows)]
        width = max(map(len, cells))
        if all(isinstance(row[index], str) for row in table.rows):
            columns.append([name.ljust(width), "-" * width, *(cell.ljust(width) for cell in cells[1:])])
        else:
            columns.append([name.rjust(width), ":".rjust(width, "-"), *(cell.rjust(width) for cell in cells[1:])])
    lines = [f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True)]
    return "\n".join([markdown_cell(table.caption), "", *lines, ""])


def csv_cell(cell: Cell) -> Cell:
    if isinstance(cell, str):  # a spreadsheet would run text that starts like a formula
        return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + printable(cell)
    return "" if math.isnan(cell) else cell


def to_csv(table: Table) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([table.columns, *(map(csv_cell, row) for row in table.rows)])
    return text.getvalue()

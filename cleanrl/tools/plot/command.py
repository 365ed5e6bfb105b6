"""The flags of `cleanrl plot`, and the way from folders to files."""

import argparse
import sys
from pathlib import Path

from cleanrl.tools.errors import BadInput, require_extra
from cleanrl.tools.plot import monitor
from cleanrl.tools.plot.logged_run import EPISODIC_RETURN, UNKNOWN_ENVIRONMENT
from cleanrl.tools.plot.panels import make_panels
from cleanrl.tools.plot.search import find_runs
from cleanrl.tools.plot.seeds import read_seeds
from cleanrl.tools.plot.statistics import ENOUGH_SEEDS
from cleanrl.tools.plot.tables import comparison_table, printable, score_table, to_csv, to_markdown
from cleanrl.tools.plot.variants import Groups, group

TABLE_WRITERS = {".md": to_markdown, ".csv": to_csv}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="folders with runs at any depth")

    add = parser.add_argument_group("figure").add_argument
    add("--output", type=Path, default=Path("curves.png"), metavar="FILE", help=".png, .svg or .pdf (%(default)s)")
    add("--x-axis", choices=["steps", "time"], default="steps", help="environment steps or wall time (%(default)s)")
    add("--tag", default=EPISODIC_RETURN, help="what the y axis shows (%(default)s)")
    add("--bins", type=int, default=50, metavar="N", help="points on a curve; fewer are smoother (%(default)s)")
    add("--width", type=float, metavar="INCHES", help="the figure's width (7, or 4.5 for one panel)")
    add("--no-caption", action="store_true", help="leave out the line below the panels")
    add("--normalize", type=Path, metavar="FILE", help='add a panel of all environments; TOML of "Id-v0" = [low, high]')

    add = parser.add_argument_group("tables").add_argument
    add("--table", type=Path, metavar="FILE", help="write the final scores to a .md or .csv file")
    add("--comparisons", type=Path, metavar="FILE", help="write the probabilities of improvement to a .md or .csv file")
    add("--baseline", metavar="VARIANT", help="compare each variant with this one only")
    add("--score-tag", metavar="TAG", help="what scores are taken from, such as eval/episodic_return (that of --tag)")
    add("--last", type=float, default=0.1, metavar="FRACTION", help="the part of a run that is scored (%(default)s)")

    add = parser.add_argument_group("variants").add_argument
    add("--ignore", nargs="+", action="extend", default=[], metavar="FLAG", help="flags, or 'source', not to group by")
    add("--label", nargs=2, action="append", default=[], metavar=("OLD", "NEW"), help="name a variant, panel or folder")


def check_options(options: argparse.Namespace) -> None:
    table_types = list(TABLE_WRITERS)
    for name, suffixes in [("output", [".png", ".svg", ".pdf"]), ("table", table_types), ("comparisons", table_types)]:
        path = getattr(options, name)
        if path is None:
            continue
        if path.suffix.lower() not in suffixes or path.is_dir():
            raise BadInput(f"--{name} {path}: name a file that ends in {' or '.join(suffixes)}")
        if path.name.endswith(monitor.SUFFIX) or path.resolve() in [folder.resolve() for folder in options.folders]:
            raise BadInput(f"--{name} {path} is the name of a run's log; choose another")
    if options.table and options.comparisons and options.table.resolve() == options.comparisons.resolve():
        raise BadInput(f"--table and --comparisons both name {options.table}; give each its own file")
    if not 1 <= options.bins <= 1000:
        raise BadInput(f"--bins {options.bins}: choose a number from 1 to 1000")
    if not 0 < options.last <= 1:
        raise BadInput(f"--last {options.last:g}: choose a fraction above 0 and up to 1, such as 0.1")
    if options.width is not None and not 2 <= options.width <= 30:
        raise BadInput(f"--width {options.width:g}: choose from 2 to 30 inches")


def notes_on_groups(groups: Groups) -> list[str]:
    notes = []
    if UNKNOWN_ENVIRONMENT in groups:
        notes.append(f"some runs do not name their environment; do so with --label '{UNKNOWN_ENVIRONMENT}' ID")
    counts = [len(seeds) for variants in groups.values() for seeds in variants.values()]
    if few := sum(count < ENOUGH_SEEDS for count in counts):
        notes.append(
            f"too few seeds to tell variants apart: {few} of {len(counts)} curves have under {ENOUGH_SEEDS}, "
            "so their intervals understate the uncertainty; run more seeds"
        )
    return notes


def write_files(contents: dict[Path, bytes]) -> None:
    """No file is replaced until all have been written."""
    drafts = {}
    try:
        for path, data in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(path.name + ".partial")
            with draft.open("wb") as file:
                drafts[path] = draft
                file.write(data)
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise BadInput(f"cannot write {path} ({error.strerror}); choose another place") from None
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def run(options: argparse.Namespace) -> int:
    require_extra("plot", "matplotlib")
    check_options(options)
    notes: list[str] = []  # held back until the end, so that bad input stays one line
    score_tag = options.score_tag or options.tag
    runs = find_runs(options.folders, notes)
    seeds = read_seeds(runs, options.tag, score_tag, options.x_axis, options.last, notes)
    ignored = {name.replace("-", "_") for name in options.ignore}
    groups, order = group(seeds, ignored, dict(options.label), notes)
    if options.baseline is not None and options.baseline not in order:
        raise BadInput(f"--baseline {options.baseline!r} is no variant; choose one of: {' | '.join(order)}")
    panels = make_panels(groups, order, options.normalize, notes)
    scores = score_table(panels, score_tag, options.last)
    comparisons = comparison_table(groups, order, options.baseline)

    from cleanrl.tools.plot.figure import Look, render

    look = Look(options.tag, options.x_axis, options.bins, options.width, has_caption=not options.no_caption)
    contents = {options.output: render(panels, order, look, file_type=options.output.suffix[1:].lower())}
    for path, table in [(options.table, scores), (options.comparisons, comparisons)]:
        if path is not None:
            contents[path] = TABLE_WRITERS[path.suffix.lower()](table).encode()
    write_files(contents)

    for table in [scores, comparisons]:
        if table.rows:
            print(to_markdown(table), flush=True)
    for note in notes + notes_on_groups(groups):
        print("note:", printable(note), file=sys.stderr)
    print("Wrote", ", ".join(printable(str(path)) for path in contents), file=sys.stderr)
    return 0

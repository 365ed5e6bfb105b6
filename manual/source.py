"""Quotes the scripts: their definitions and their flags. They are parsed, so the build needs no torch."""

import ast
import functools
import itertools
import re
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

from mkdocs.exceptions import PluginError

FIRST_RUN_FLAG = "--seed"  # in `Args`, the algorithm's flags stand above it
PHASE = re.compile(r" *# (\d+)\. ")
COMPUTED_DEFAULTS = {
    "Path(__file__).stem": "the script's name",
    "field(default_factory=dict)": "`{}`",
    "field(default_factory=list)": "none",
}


class Flag(NamedTuple):
    name: str
    default: str
    meaning: str


@functools.cache
def parse(source: str) -> ast.Module:
    return ast.parse(source)


def find(script: Path, name: str) -> tuple[Any, list[str]]:
    """The definition of a function, a class or a `Class.method`, and the lines of the script."""
    if not script.is_file():
        raise PluginError(f"there is no script {script} to take {name} from")
    source = script.read_text(encoding="utf-8")
    node: Any = parse(source)
    for part in name.split("."):
        node = next((child for child in node.body if getattr(child, "name", None) == part), None)
        if node is None:
            raise PluginError(f"{script.name} does not define {name}")
    return node, source.splitlines()


def code_block(script: Path, name: str) -> str:
    """A whole definition or, for a name such as `train, phase 3`, its lines from the comment `# 3.` to the next."""
    definition, _, phase = name.partition(", phase ")
    node, lines = find(script, definition)
    first_line, end = min(part.lineno for part in [node, *node.decorator_list]), node.end_lineno + 1
    if phase:
        starts = {match[1]: line for line in range(first_line, end) if (match := PHASE.match(lines[line - 1]))}
        if phase not in starts:
            raise PluginError(f"{definition} in {script.name} has no phase {phase}")
        first_line = starts[phase]
        end = min((line for line in starts.values() if line > first_line), default=end)
    code = textwrap.dedent("\n".join(lines[first_line - 1 : end - 1])).rstrip()
    return f'```python title="{name}, in {script.name} at line {first_line}"\n{code}\n```'


def describe_flag(field: Any, lines: list[str]) -> Flag:
    value = field.value
    default = lines[value.lineno - 1][value.col_offset : value.end_col_offset].strip('"')
    default = COMPUTED_DEFAULTS.get(ast.unparse(value), f"`{default}`")
    # The formatter may have spread the flag over several lines, with its comment on any of them.
    meaning = "".join(line.partition("  # ")[2] for line in lines[field.lineno - 1 : field.end_lineno])
    meaning = meaning.replace("|", r"\|")
    meaning = re.sub(r"--[\w-]+", r"`\g<0>`", meaning)
    annotation = field.annotation
    if isinstance(annotation, ast.Subscript) and ast.unparse(annotation.value) == "Literal":
        meaning += ": " + ", ".join(f"`{choice}`" for choice in ast.literal_eval(annotation.slice))
    return Flag("--" + field.target.id.replace("_", "-"), default, meaning)


def read_flags(script: Path) -> list[Flag]:
    args, lines = find(script, "Args")
    return [describe_flag(field, lines) for field in args.body if isinstance(field, ast.AnnAssign)]


def flag_table(heading: str, flags: list[Flag]) -> str:
    rows = [f"| `{flag.name}` | {flag.default} | {flag.meaning} |" for flag in flags]
    return "\n".join([f"## {heading}", "", "| Flag | Default | Meaning |", "|---|---|---|", *rows])


def flag_tables(folder: Path) -> str:
    """One table of the run flags that are the same in all scripts, and one of the rest for each script."""
    by_script = {script.name: read_flags(script) for script in sorted(folder.glob("[a-z]*.py"))}
    run_flags = itertools.dropwhile(lambda flag: flag.name != FIRST_RUN_FLAG, by_script["ppo.py"])
    shared = [flag for flag in run_flags if all(flag in flags for flags in by_script.values())]
    tables = [flag_table("Every script", shared)]
    for name, flags in by_script.items():
        tables.append(flag_table(f"`{name}`", [flag for flag in flags if flag not in shared]))
    return "\n\n".join(tables)

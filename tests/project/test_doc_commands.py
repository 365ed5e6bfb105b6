"""The commands in the README and the manual work. Each page's are run in order, in a scratch clone, on small budgets.

Every `sh` or `bash` block takes part. A `python` or `toml` block whose first line is a comment with a file's name, such
as `# corridor.py`, is written to that file. A command must match either `NOT_RUN` or `RUNNERS`.
"""

import dataclasses
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from catalog import BY_NAME, ROOT, case
from cleanrl.tools import cli
from cleanrl.tools.check.trials import as_flags
from cleanrl.tools.launch import script_of
from cleanrl.tools.scripts import load_script
from cleanrl.tools.sync import MARKER
from onefile_runner.base.flags import read_command_line

QUICK_PAGES = ["docs/index.md"]

# What is left out, by a pattern for the start of the command.
NOT_RUN = {
    r"(python -m )?(pip|venv|uv sync|uv pip)\b|source |apt |git clone |cd ": "installs",
    r"pytest\b|mkdocs\b|bash \.ci/run": "is a check of its own",
    r"(image=\$\()?(aws|docker) |wandb login": "needs AWS, Docker or an account",
    r"cleanrl sweep .*--backend (slurm|aws) .*--(status|cancel)": "asks a cluster",
    r".*(--upload-model|hf://)": "needs the Hub; test_hub.py has a mock",
    r"torchrun --nnodes ": "needs several machines",
    r"tensorboard ": "starts a server",
    r"python benchmark/|benchmark/gpu\.sh": "takes or tabulates measurements",
}

# What a page takes for granted that its reader has done. Local runs stand in for those from SB3.
GIVEN = {
    "docs/enjoy.md": "python cleanrl/ppo.py --run-dir runs/cartpole",
    "docs/export.md": "python cleanrl/ppo.py --run-dir runs/cartpole",
    "docs/trust.md": "python cleanrl/ppo.py --run-dir runs/cartpole",
    "docs/plotting.md": """
        cp cleanrl/ppo.py my_ppo.py
        python cleanrl/ppo.py
        python my_ppo.py
    """,
}

# Appended to a command, since the last of a flag wins. A script is given those that it has flags for.
SMALL_RUN = {
    "total_timesteps": 256,
    "num_envs": 2,
    "local_num_envs": 2,
    "num_steps": 32,
    "sequence_length": 16,
    "num_minibatches": 2,
    "update_epochs": 1,
    "learning_starts": 240,
    "buffer_size": 1000,
    "batch_size": 32,
    "teacher_steps": 8,
    "offline_steps": 2,
    "eval_frequency": 256,
    "eval_episodes": 1,
    "compile": False,
}
SMALL_TOOL = {
    "sweep": {"num_seeds": 1},
    "tune": {"num_seeds": 1, "confirm_seeds": 1, "trials": 1},
    "enjoy": {"episodes": 1},
    "collect": {"steps": 50},
}


# ---- Reading a page --------------------------------------------------------------------------------------------------


def blocks(page):
    """The language and the text of each fenced block."""
    fenced = re.findall(r"^ *```(\w*)[^\n]*\n(.*?)^ *```", page, re.MULTILINE | re.DOTALL)
    return [(language, textwrap.dedent(text)) for language, text in fenced]


def files_in(page):
    texts = [text for language, text in blocks(page) if language in ("python", "toml")]
    return {match[1]: text for text in texts if (match := re.match(r"# (\w+\.(py|toml))\n", text))}


def split_commands(text):
    """Each command as its words, without the `uv run` that only picks a Python environment."""
    pieces = re.split(r"\n|&&", text.replace("\\\n", " "))
    plain = [re.sub(r"^\s*(python -m )?uv run (--all-extras |--extra \S+ )*", "", piece) for piece in pieces]
    return [words for piece in plain if (words := shlex.split(piece, comments=True))]


def commands_in(page):
    texts = [text for language, text in blocks(page) if language in ("sh", "bash")]
    commands = [words for text in texts for words in split_commands(text)]
    return [words for words in commands if not any(re.match(pattern, " ".join(words)) for pattern in NOT_RUN)]


# ---- Running a command -----------------------------------------------------------------------------------------------


def small_flags(script):
    names = {field.name for field in dataclasses.fields(script.Args)}
    return as_flags({name: value for name, value in SMALL_RUN.items() if name in names})


def shortened(script, flags):
    """The flags of a command, for a small run. Atari's games are cut short too."""
    typed = read_command_line(script.Args, flags)  # first, or a small flag could hide a mistake in the one it replaces
    flags = [*flags, *small_flags(script)]
    if hasattr(script.Args, "frame_stack"):
        limit = "max_cycles" if hasattr(script, "load_parallel_env") else "max_episode_steps"
        flags += as_flags({"env_kwargs": typed.get("env_kwargs", {}) | {limit: 200}})
    return flags


def run_python(words):
    _, path, *flags = words
    if not MARKER.search(Path(path).read_text()):
        runpy.run_path(path, run_name="__main__")
        return 0
    script = load_script(path)
    return script.main(flags if "--help" in flags else shortened(script, flags))


def run_ranks(words):
    """torchrun, on loopback."""
    place = next(index for index, word in enumerate(words) if word.endswith(".py"))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *words[1 : place + 1]]
    flags = shortened(load_script(words[place]), words[place + 1 :])
    return subprocess.run([*launcher, *flags], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}).returncode


def run_tool(words):
    end = words.index("--") if "--" in words else len(words)
    own_words, script_flags = words[1:end], words[end:]
    for index, word in enumerate(own_words):
        if word.startswith("python "):  # a --command
            script = load_script(script_of(shlex.split(word)))
            own_words[index] = f"{word} {shlex.join(small_flags(script))}"
    if script_flags:  # these win over a --command's
        script_flags += as_flags({"total_timesteps": SMALL_RUN["total_timesteps"]})
    if re.search(r"--backend[ =](docker|slurm|aws)", " ".join(own_words)):
        own_words = [word for word in own_words if word != "--detach"] + ["--dry-run"]
    return cli.main([*own_words, *as_flags(SMALL_TOOL.get(own_words[0], {})), *script_flags])


def run_benchmark(words):
    """Only its plan: a published sweep has too many runs."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run([*words, "--dry-run"], env=os.environ | {"PATH": path}).returncode


def run_program(words):
    return subprocess.run(words).returncode


RUNNERS = {
    r"python \S+\.py\b": run_python,
    r"torchrun --standalone ": run_ranks,
    r"cleanrl ": run_tool,
    r"(bash )?benchmark/\w+\.sh\b": run_benchmark,
    r"(cp|mkdir) ": run_program,
}


def runner_of(words):
    return next((runner for pattern, runner in RUNNERS.items() if re.match(pattern, " ".join(words))), None)


def exit_status(words):
    try:
        return runner_of(words)(words)
    except SystemExit as stop:  # as after --help
        return stop.code or 0


# ---- The tests -------------------------------------------------------------------------------------------------------

PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = {path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8") for path in PATHS}


@pytest.fixture
def clone(own_import_path):
    """Copies, so that no command can change the repository."""
    for folder in ["cleanrl", "benchmark"]:
        shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("__pycache__"))
    yield
    for path in Path().glob("*.py"):  # another page may define a module of the same name
        sys.modules.pop(path.stem, None)


@pytest.mark.parametrize(
    "name", [case(name, is_quick=name in QUICK_PAGES) for name in PAGES if commands_in(PAGES[name])]
)
def test_a_pages_commands_work(name, clone):
    for file_name, text in files_in(PAGES[name]).items():
        Path(file_name).write_text(text)
    for words in [*split_commands(GIVEN.get(name, "")), *commands_in(PAGES[name])]:
        print("$", shlex.join(words))
        assert exit_status(words) == 0, shlex.join(words)


def test_every_command_is_run_or_left_out_by_a_rule():
    unknown = [(name, words) for name, page in PAGES.items() for words in commands_in(page) if not runner_of(words)]
    assert not unknown, "add a rule to NOT_RUN or RUNNERS"
    assert all(commands_in(PAGES[name]) for name in [*QUICK_PAGES, *GIVEN])


def test_every_small_flag_is_a_flag():
    assert all(any(script.has(name) for script in BY_NAME.values()) for name in SMALL_RUN)


def test_reading_a_page():
    page = textwrap.dedent("""
        ```toml
        # mine.toml
        seed = 2
        ```
        ```python
        # A fragment.
        ```
        ```sh
        pip install uv && python -m uv run python ppo.py \\
            --env-kwargs '{"size": 3}'  # it's a comment
        cleanrl sweep --backend aws --cancel
        ```
        - In a list:
          ```bash
          cleanrl enjoy run
          ```
    """)
    assert files_in(page) == {"mine.toml": "# mine.toml\nseed = 2\n"}
    assert commands_in(page) == [["python", "ppo.py", "--env-kwargs", '{"size": 3}'], ["cleanrl", "enjoy", "run"]]

"""The manual builds strictly, needs no network, and keeps up with the scripts."""

import dataclasses
import json
import os
import re
import subprocess
import sys
import textwrap
from html.parser import HTMLParser
from pathlib import Path

import pytest
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort

from catalog import BY_NAME
from cleanrl.tools.scripts import bundled_scripts
from onefile_runner.errors import flag
from script_text import END_OF_ALGORITHM, LOOP

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / "docs/algorithms").glob("*.md"))
TAG = r"(?:charts|losses|eval)/[\w/{}.-]+"  # in a script, it may be an f-string
RUNNER = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("cleanrl/onefile_runner/**/*.py"))
MEASURED = {json.loads(path.read_bytes())["script"] for path in ROOT.glob("benchmark/results/*.json")}
EQUATION = re.compile(r"\$\$[^$]+\$\$|\$[^$]+\$")
each_script = pytest.mark.parametrize("script", bundled_scripts(), ids=lambda path: path.stem)


class Html(HTMLParser):
    """A built page, as its elements and its words."""

    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(read(path))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, wanted):
        return [attributes for tag, attributes in self.elements if tag == wanted]


def read(path):
    return path.read_text(encoding="utf-8")


def scripts_of(page):
    """The scripts that the page's first paragraph links to."""
    return [script for script in bundled_scripts() if f"/{script.name})" in read(page).split("\n\n")[1]]


def page_of(script):
    (page,) = [page for page in PAGES if script in scripts_of(page)]
    return page


def tags_of(script):
    """A pattern for each tag that the script logs, or the runner for it."""
    return {re.sub(r"\{.*?\}", r"\\w+", tag) for tag in re.findall(f'"({TAG})"', read(script) + RUNNER)}


@pytest.mark.integration
def test_the_real_manual_builds_offline_with_its_equations_and_flags(tmp_path):
    """One test, since a fixture would be built again by each worker of pytest-xdist."""
    site = tmp_path / "site"
    (tmp_path / "torch.py").write_text("raise ImportError('the manual must build without torch')")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", site]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr

    assert_nothing_comes_from_outside(site)
    for page in PAGES:
        built = Html(site / "algorithms" / f"{page.stem}.html")
        assert len(built.all("math")) == len(EQUATION.findall(read(page))) > 0, page
        assert not re.search(r"\$|\\[(\[]|^(Code|Curves): ", built.text, re.MULTILINE), page
    assert_flags_are_listed(site)


def assert_nothing_comes_from_outside(site):
    for path in site.rglob("*.html"):
        for tag, attributes in Html(path).elements:
            for name in ["src", "srcset", "data"] + ([] if tag == "a" else ["href"]):
                assert "//" not in attributes.get(name, ""), (path, tag, attributes)
        assert not re.search(r"url\(|@import", read(path)), path
    for path in site.rglob("*.css"):
        assert not re.search(r"""url\(["']?(https?:)?//|@import""", read(path)), path


def assert_flags_are_listed(site):
    text = Html(site / "flags.html").text
    _, shared, *tables = re.split(r"Flag\s+Default\s+Meaning", text)
    for script, table in zip(bundled_scripts(), tables, strict=True):
        flags = [flag(field.name) for field in dataclasses.fields(BY_NAME[script.stem].module.Args)]
        assert sorted(re.findall(r"^(--[\w-]+)\n(?!\n)", shared + table, re.MULTILINE)) == sorted(flags), script
    assert text.count("--num-threads\nNone\nthreads for torch") == 1
    assert "--device-ids\nnone\neach local rank's GPU" in text
    assert "--num-levels\n0\nlevels to train on" in text
    assert "--n-atoms\n101\n" in text


@each_script
def test_a_script_has_a_page_with_its_curves_or_the_command_that_would_measure_them(script):
    page = read(page_of(script))
    drawn = " ".join(line.partition(" beside ")[0] for line in re.findall(r"^Curves: .*", page, re.MULTILINE))
    if f"`{script.stem}`" not in drawn:
        assert script.stem not in MEASURED, "name it in the page's Curves: line"
        assert f"`bash benchmark/{script.stem}.sh`" in page


@each_script
def test_each_logged_tag_is_explained_on_the_page_or_on_one_that_it_links_to(script):
    page = page_of(script)
    linked = [page.with_name(name) for name in re.findall(r"\]\(([\w-]+\.md)", read(page))]
    first_cells = re.findall(r"^\|([^|]+)\|", "\n".join(map(read, [page, *linked])), re.MULTILINE)
    assert any(tag.startswith("losses/") for tag in tags_of(script))
    for tag in tags_of(script):
        assert re.search(f"`{tag}`", " ".join(first_cells)), tag

    logged = "|".join(tag for sibling in scripts_of(page) for tag in tags_of(sibling))
    for tag in re.findall(f"`({TAG})`", read(page)):
        assert re.fullmatch(logged, tag), tag


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_equations_avoid_what_github_takes_for_markdown(page):
    for equation in EQUATION.findall(read(page)):
        assert not re.search(r"\\[^a-zA-Z]|[*<>|]|\\operatorname", equation), equation


@pytest.fixture
def build_page(tmp_path):
    """Builds a manual of one page, in a repository with one script and the results in results/."""
    for folder in ["docs", "results"]:
        (tmp_path / folder).mkdir()
    (tmp_path / "script.py").write_text(
        "class Agent:\n    @staticmethod\n    def act():\n        return 1\n\n    def rest():\n        return 2\n"
    )

    def build_page(markdown):
        (tmp_path / "docs/index.md").write_text(f"# Title\n\n{markdown}")
        places = {"docs_dir": str(tmp_path / "docs"), "site_dir": str(tmp_path / "site")}
        settings = {"nav": ["index.md"], "strict": True, "extra": {"results": str(tmp_path / "results")}}
        build(load_config(str(ROOT / "mkdocs.yml"), **places, **settings))
        return Html(tmp_path / "site/index.html")

    return build_page


def test_code_is_taken_from_the_script_and_a_linked_file_joins_the_site(build_page, tmp_path):
    page = build_page("Code: [`Agent.act`](../script.py)\n\nSee [the script](../script.py).\n")
    assert "@staticmethod\ndef act():\n    return 1\n" in page.text
    assert "return 2" not in page.text
    assert {"href": "repository/script.py.txt"} in page.all("a")
    assert read(tmp_path / "site/repository/script.py.txt") == read(tmp_path / "script.py")


def test_a_phase_reaches_from_its_comment_to_the_next(build_page, tmp_path):
    (tmp_path / "script.py").write_text("def train():\n    # 1. Play.\n    play()\n\n    # 2. Learn.\n    learn()\n")
    text = build_page("Code: [`train, phase 1`](../script.py)").text
    assert "# 1. Play.\nplay()\n" in text
    assert "Learn" not in text


@pytest.mark.parametrize(
    ("markdown", "complaint"),
    [
        ("Code: [`Agent.play`](../script.py)", "script.py does not define Agent.play"),
        ("Code: [`Agent, phase 2`](../script.py)", "Agent in script.py has no phase 2"),
        ("Code: [`Agent`](../other.py)", "there is no script"),
        ("Curves: [`ppo` beside `pop`](index.md)", "there is no script pop.py"),
        ("[the licence](../LICENCE)", "../LICENCE leads nowhere"),
        (r"$\gama$", r"cannot typeset \gama"),
        ("$x^$", "cannot typeset x^"),
    ],
)
def test_a_mistake_in_a_page_fails_the_build(markdown, complaint, build_page, caplog):
    with pytest.raises(Abort):
        build_page(markdown)
    assert complaint in caplog.text


def test_a_panel_for_each_task_shows_every_seed_with_the_command_and_the_reference(build_page, tmp_path):
    curves = {"charts/episodic_return": [[500, 3, 10.0], [1000, 2, 20.0]]}
    for script, env_id, seeds in [("c51", "A-v0", 3), ("c51", "mine:B-v0", 1), ("dqn", "A-v0", 2), ("dqn", "C-v0", 1)]:
        runs = [{"seed": seed, "eval_returns": [seed, seed + 1], "curves": curves} for seed in range(seeds)]
        summary = {"script": script, "env_id": env_id, "steps": 1000, "flags": "", "runs": runs}
        summary |= {"command": f"python {script}.py --env-id {env_id}", "reference": f"published for {script}"}
        (tmp_path / f"results/{script}-{seeds}.json").write_text(json.dumps(summary))

    page = build_page("Curves: [`c51`, `pqn` beside `dqn`](index.md)")
    assert [image["src"] for image in page.all("img")] == ["curves/c51-A-v0.svg", "curves/c51-B-v0.svg"]
    figure = read(tmp_path / "site/curves/c51-A-v0.svg")
    colors = [span["style"].removeprefix("background: ") for span in page.all("span") if span.get("class") == "swatch"]
    assert [figure.count(f"stroke: {color}") for color in colors[:2]] == [3, 2]
    assert "0.5 (seed 0), 1.5 (seed 1), 2.5 (seed 2)" in page.text
    for words in ["python c51.py --env-id mine:B-v0", "published for c51", "published for dqn"]:
        assert words in page.text
    assert re.findall(r"Nothing has been measured for (\w+)", page.text) == ["pqn"]


def test_the_readme_shows_ppos_loop():
    readme, source = (ROOT / "README.md").read_text(), (ROOT / "cleanrl/ppo.py").read_text()
    loop = source[source.index(LOOP) : source.index(END_OF_ALGORITHM)]
    assert textwrap.dedent(loop) in readme

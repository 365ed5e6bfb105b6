"""The logs after a resume: metrics.jsonl as an editor or a copy left it, and what a real TensorBoard shows."""

import json
import math
import re
import signal
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from catalog import logged, one_script
from cleanrl.tools import cli
from cleanrl.tools.run_folder import open_run
from onefile_runner.errors import BadInput
from onefile_runner.storage import logs
from onefile_runner.storage.logs import Logs

METRICS = Path("metrics.jsonl")


def log(opened, step, tag, *values):
    """As a script's `Run` does. The clock stands still, so it cannot order the rows."""
    for value in values:
        opened.writer.add_scalar(tag, float(value), step)
        opened.add_row(step, 1.0, {tag: float(value)})


def killed_after_a_checkpoint(folder=Path()):
    """Logs with the values 1 to 5 before a checkpoint at step 40, and negative ones after it. Returns their sizes."""
    with closing(Logs(folder, {}, "id")) as opened:
        log(opened, 20, "return", 1, 2)
        log(opened, 40, "return", 3, 4)
        log(opened, 40, "loss", 5)
        sizes = opened.sync()
        log(opened, 40, "final", -1, -2)
        log(opened, 60, "return", -3, -4)
        log(opened, 60, "loss", -5)
    return sizes


def resume(sizes):
    with closing(Logs(Path(), sizes, "id")) as opened:
        log(opened, 80, "return", 6)
        return opened.sync()


def values_in_metrics():
    text = METRICS.read_bytes().decode("ascii")
    assert text.endswith("}\n") and "\r" not in text
    return [[*json.loads(line).values()][-1] for line in text.splitlines()]


@pytest.fixture
def sizes():
    return killed_after_a_checkpoint()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", " \n\n"])
def test_metrics_saved_in_another_form_lose_nothing(sizes, encoding, line_end, capsys):
    METRICS.write_bytes(METRICS.read_text().strip().replace("\n", line_end).encode(encoding))
    resume(sizes)
    assert values_in_metrics() == [1, 2, 3, 4, 5, 6]
    assert capsys.readouterr().out == ""


def test_metrics_in_utf_16_are_refused_and_left_as_they_are(sizes):
    METRICS.write_bytes(saved := METRICS.read_text().encode("utf-16"))
    with pytest.raises(BadInput, match="is not in UTF-8"):
        resume(sizes)
    assert METRICS.read_bytes() == saved


def test_metrics_cut_at_any_byte_resume_at_a_line_end(sizes, capsys):
    whole = METRICS.read_bytes()
    for size in range(len(whole)):
        METRICS.write_bytes(whole[:size])
        resume(sizes)
        for later_part in sorted(Path().glob("events.*"))[1:]:
            later_part.unlink()
        rows = min(whole[:size].count(b"}"), 5)
        assert values_in_metrics() == [*range(1, rows + 1), 6]
        said, rest = capsys.readouterr().out, ["none left", "step 20", "step 20", "step 40", "step 40"]
        assert ("is missing" in said and rest[rows] in said) if rows < 5 else said == ""
    assert not list(Path().glob("metrics-*"))


def test_a_deleted_row_lets_no_abandoned_one_in(capsys):
    sizes, lines = killed_after_a_checkpoint(), METRICS.read_text().splitlines(keepends=True)
    METRICS.write_text("".join(lines[2:]))
    sizes = resume(sizes)
    assert values_in_metrics() == [3, 4, 5, 6]
    assert "missing about 40% of its rows" in capsys.readouterr().out
    resume(sizes)
    assert (values_in_metrics(), capsys.readouterr().out) == ([3, 4, 5, 6, 6], "")


def test_lines_that_are_not_rows_are_set_aside(capsys):
    sizes, lines = killed_after_a_checkpoint(), METRICS.read_bytes().splitlines(keepends=True)
    strays = b'\0\xff\n[1]\n{"global_step": 40, "wall_seconds": Infinity}\n'
    METRICS.write_bytes(damaged := b"".join([lines[0], lines[1][:20], lines[2], strays, *lines[3:]]))
    resume(sizes)
    assert values_in_metrics() == [1, 4, 5, 6]
    assert "metrics-before-40.jsonl" in capsys.readouterr().out
    assert Path("metrics-before-40.jsonl").read_bytes() == damaged


def test_deleted_logs_are_reported(sizes, capsys):
    for path in Path().iterdir():
        path.unlink()
    sizes = resume(sizes)
    rows, events = capsys.readouterr().out.splitlines()
    assert "100% of its rows" in rows and "TensorBoard's curves have a gap" in events
    resume(sizes)
    assert capsys.readouterr().out == ""


@one_script
def test_a_run_with_cut_windows_metrics_is_extended_and_plotted(script, capsys):
    run = script.train(total_timesteps=256)
    before = [row for row in open_run(run).metrics() if "eval/episodic_return" not in row]
    lines = (run / METRICS).read_text().splitlines()
    (run / METRICS).write_bytes("\r\n".join([*lines[:5], lines[5][:30]]).encode("utf-8-sig"))
    script.train(total_timesteps=512, resume=True)
    assert f"its last is now of step {before[4]['global_step']}." in capsys.readouterr().out
    after = list(open_run(run).metrics())
    assert after[:5] == before[:5] and after[5]["global_step"] > 256
    assert cli.main(["plot", "run", "--table", "scores.csv"]) == 0


@one_script
def test_each_value_gets_a_step_of_its_own_in_tensorboard(script):
    script.train("CartPole-v1", {"max_episode_steps": 7}, num_steps=8, total_timesteps=32, eval_episodes=10)
    events = EventAccumulator("run").Reload()
    assert [event.step for event in events.Scalars("charts/episodic_return")] == [28, 29, 30, 31]
    assert [event.step for event in events.Scalars("eval/episodic_return")] == [*range(32, 42)]


def test_a_retraction_is_deleted_once_it_has_been_read(monkeypatch):
    sizes = killed_after_a_checkpoint()
    with closing(Logs(Path(), sizes, "id")) as opened:
        opened.sync()
        assert opened.retraction.exists()
        monkeypatch.setattr(logs, "RETRACTION_SECONDS", -math.inf)
        opened.sync()
        assert not opened.retraction.exists()


@contextmanager
def tensorboard(is_fast):
    """Serves the working folder. Yields a function that waits until the run `run` shows the given points."""
    flags = ["--logdir=.", "--host=127.0.0.1", "--port=0", "--reload_interval=1", f"--load_fast={is_fast}".lower()]
    command = [sys.executable, "-m", "tensorboard.main", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://127[\d.:]+", line)))
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def get(route, **query):
                with opener.open(f"{address}/data/plugin/scalars/{route}?{urllib.parse.urlencode(query)}") as answer:
                    return json.load(answer)

            def shown():
                series = {tag: get("scalars", run="run", tag=tag) for tag in get("tags").get("run", [])}
                return {tag: [(step, value) for _, step, value in points] for tag, points in series.items() if points}

            def shows(expected):
                deadline = time.monotonic() + 60
                while shown() != expected and time.monotonic() < deadline:
                    time.sleep(0.3)
                assert shown() == expected

            yield shows
        finally:
            server.send_signal(signal.SIGTERM)  # its data server leaves with it


@pytest.mark.parametrize("is_fast", [True, False])
@pytest.mark.integration
def test_an_open_tensorboard_shows_every_value_and_drops_the_abandoned_ones(is_fast):
    (folder := Path("run")).mkdir()
    sizes = killed_after_a_checkpoint(folder)
    kept = {"return": [(20, 1), (21, 2), (40, 3), (41, 4)], "loss": [(40, 5)]}
    abandoned = {"return": [(60, -3), (61, -4)], "loss": [(60, -5)], "final": [(40, -1), (41, -2)]}
    with tensorboard(is_fast) as shows:
        shows({tag: kept.get(tag, []) + abandoned[tag] for tag in abandoned})
        with closing(Logs(folder, sizes, "id")) as opened:
            log(opened, 80, "return", 6)  # later than the abandoned ones, as when episodes restart
        shows(kept | {"return": [*kept["return"], (80, 6)]})
        with closing(Logs(folder, sizes, "id")) as opened:  # killed again, before another checkpoint
            log(opened, 100, "final", 7, 8)
        shows(kept | {"final": [(100, 7), (101, 8)]})


@pytest.mark.slow
@pytest.mark.parametrize("is_fast", [True, False])
@one_script
def test_tensorboard_opened_before_or_after_a_run_is_extended(script, is_fast):
    def points():
        series = {}
        for row in open_run("run").metrics():
            for tag in row.keys() - {"global_step", "wall_seconds"}:
                earlier = series.setdefault(tag, [])
                step = max(row["global_step"], earlier[-1][0] + 1 if earlier else 0)
                earlier.append((step, pytest.approx(float(np.float32(row[tag])))))
        return series

    settings = {"env": "CartPole-v1", "kwargs": {"max_episode_steps": 7}, "num_envs": 4, "eval_episodes": 10}
    run = script.train(**settings, total_timesteps=256)
    assert (len(logged(run, "eval/episodic_return")), len(logged(run, "charts/episodic_return"))) == (10, 36)
    with tensorboard(is_fast) as shows:
        shows(points())
        script.train(**settings, total_timesteps=512, resume=True)
        shows(points())
    with tensorboard(is_fast) as shows:
        shows(points())

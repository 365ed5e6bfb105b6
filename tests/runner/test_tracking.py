"""TensorBoard, Weights & Biases and videos, each read back."""

import ctypes.util
import json
import signal
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import probes
from catalog import every_script_but_quickly, logged, one_script, scripts_where
from cleanrl.tools.run_folder import open_run
from onefile_runner.errors import Stopped
from onefile_runner.storage.tracking import ShieldedRun
from videos import read_mp4


def frames_of(video):
    return read_mp4(video)[0]


def wandb_records(folder):
    """An offline run's file is a 7-byte header, then LevelDB log records, which 32 KiB blocks cut into fragments."""
    (path,) = folder.glob("*.wandb")
    data, position, whole = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left_in_block := -position % 32768) < 7:
            position += left_in_block
        _, length, kind = struct.unpack_from("<IHB", data, position)
        whole += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(whole)
            whole = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@one_script
def test_tensorboard_holds_what_the_metrics_file_does(script):
    run = script.train(total_timesteps=384, eval_frequency=128)
    events = EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()
    rows = list(open_run(run).metrics())
    assert set(events.Tags()["scalars"]) == {tag for row in rows for tag in row} - {"global_step", "wall_seconds"}
    for tag in events.Tags()["scalars"]:
        steps = [row["global_step"] for row in rows if tag in row]
        spread = [step + steps[:index].count(step) for index, step in enumerate(steps)]  # it shows one value a step
        assert [event.step for event in events.Scalars(tag)] == spread
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(logged(run, tag))


@one_script
@pytest.mark.integration
def test_an_offline_wandb_run_and_its_continuation(script):
    folder, place = Path("w/lr[1e-3]"), {"wandb_project_name": "mine", "wandb_entity": "lab"}  # the name is no pattern
    flags = script.flags(probes.Painted, track=True, capture_video=True, run_dir=str(folder), eval_episodes=3, **place)
    secret = "0123456789abcdef" * 2 + "01234567"
    parts = []
    for more in [[], ["--resume", "--total-timesteps", "512"]]:
        process = script.launch([*flags, *more], {"WANDB_API_KEY": secret, "WANDB_X_STATS_SAMPLING_INTERVAL": "0.1"})
        assert secret not in "".join(process.communicate())
        assert process.returncode == 0
        parts.append((folder / "wandb/latest-run").resolve())
    records = [record for part in parts for record in wandb_records(part)]

    runs = {(record.run.run_id, record.run.project, record.run.entity) for record in records if record.HasField("run")}
    assert runs == {(open_run(folder).meta["id"], "mine", "lab")}
    rows = [as_dict(record.history.item) for record in records if record.HasField("history")]
    for tag in ["losses/value_loss", "charts/episodic_return"]:
        expected = [(row["global_step"], row[tag]) for row in open_run(folder).metrics(tag)]
        assert [(row["global_step"], row[tag]) for row in rows if tag in row] == expected
    assert len([row for row in rows if "eval/episodic_return" in row]) == 2 * 3
    summary = as_dict(item for record in records for item in record.summary.update)
    assert summary["eval/episodic_return"] == pytest.approx(np.mean(logged(folder, "eval/episodic_return")))
    config = as_dict(item for record in records for item in record.config.update)
    assert (config["gamma"], config["total_timesteps"]) == (0.9, 512)
    assert any("memory" in item.key for record in records for item in record.stats.item)
    files = parts[0] / "files"
    assert (files / "script.py").read_text() == script.path.read_text()
    assert f"numpy=={np.__version__}" in (files / "requirements.txt").read_text()
    assert [len(frames_of(video)) for video in files.rglob("*.mp4")] == [5]
    assert not [path for path in Path().rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


def tracked_until(script, number, whom):
    """The exit status and the output of a tracked run whose task sends a signal at its 50th step."""
    flags = script.flags("signalling_task:Signalling", {"number": number, "whom": whom}, track=True, num_envs=1)
    process = script.launch(flags, stderr=subprocess.STDOUT)
    output = process.communicate(timeout=300)[0]
    assert "Traceback" not in output
    return process.returncode, output


@one_script
@pytest.mark.slow
def test_a_signal_that_also_ends_wandbs_service_leaves_a_checkpoint(script):
    status, output = tracked_until(script, signal.SIGTERM, ["service", "run"])
    step = max(row["global_step"] for row in open_run("run").metrics())
    assert (status, step >= 50) == (143, True)
    assert f"The last checkpoint is at step {step}." in output


@pytest.mark.slow
@one_script
def test_a_clean_stop_is_no_failure_in_wandb(script):
    assert tracked_until(script, signal.SIGTERM, ["run"])[0] == 143
    records = wandb_records(Path("run/wandb/latest-run"))
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0]


@pytest.mark.slow
@one_script
def test_a_run_outlives_wandbs_service(script):
    status, output = tracked_until(script, signal.SIGKILL, ["service"])
    assert (status, output.count("W&B has failed")) == (0, 1)
    assert json.loads(Path("run/result.json").read_text())["global_step"] == 256


@pytest.mark.parametrize(("error", "exit_code"), [(None, 0), (Stopped(), 0), (FloatingPointError(), 1)])
def test_wandb_is_told_of_failures_alone(error, exit_code):
    told = {}
    ShieldedRun(SimpleNamespace(finish=told.update)).__exit__(type(error), error, None)
    assert told == {"exit_code": exit_code}


def test_wandbs_table_of_runs_gets_the_mean_of_the_final_episodes():
    wandb_run = SimpleNamespace(summary={})
    for returns in [[1, 2, 6], []]:
        ShieldedRun(wandb_run).summarize(returns)
        assert wandb_run.summary == {"eval/episodic_return": 3}


@every_script_but_quickly("ppo")
def test_videos_of_an_environment_with_no_frame_rate(script):
    run = script.train(probes.Painted, capture_video=True, eval_frequency=128, total_timesteps=640, run_dir="-a: b")
    videos = sorted((run / "videos").iterdir())
    assert [video.name for video in videos] == [f"step-{step}.mp4" for step in [128, 256, 512, 640]]
    for video in videos:
        white_share = frames_of(video.resolve()).mean(axis=(1, 2, 3)) / 255
        assert white_share == pytest.approx(np.arange(1, 6) * 8 / 47, abs=0.03)


@pytest.mark.slow
@scripts_where(lambda script: script.name in ("ppo", "ppo_continuous_action"))
def test_real_environments_are_filmed_with_no_display(script):
    if script.continuous and not (ctypes.util.find_library("OSMesa")):
        pytest.skip("needs software rendering: apt install libosmesa6")
    task = ("Hopper-v5", {"max_episode_steps": 4}) if script.continuous else ("CartPole-v1", {"max_episode_steps": 9})
    # MuJoCo's renderer and torch's compiler, which its optimizers import, clash if they are loaded in the wrong order.
    process = script.launch(script.flags(*task, capture_video=True, eval_frequency=128))
    errors = process.communicate()[1]
    assert (process.returncode, "Traceback" in errors) == (0, False)
    for name in ["step-128.mp4", "step-256.mp4"]:
        frames = frames_of(Path("run/videos", name))
        assert frames.std(axis=(1, 2, 3)).min() > 5
        assert (frames[0] != frames[-1]).any()

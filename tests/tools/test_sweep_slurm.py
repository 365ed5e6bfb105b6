"""`cleanrl sweep --backend slurm`, on a real one-node Slurm that listens on loopback."""

import getpass
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from cleanrl.tools.cli import main
from cleanrl.tools.sweep.slurm import Slurm
from sweep_helpers import (
    AWKWARD,
    assert_refused,
    copy_stand_in,
    first_steps,
    folders,
    held,
    in_background,
    is_alive,
    press_ctrl_c,
    read,
    starts,
    sweep,
    sweep_of_an_uninstalled_clone,
    sweep_words,
    wait_for,
)

pytestmark = pytest.mark.integration

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.sock,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
MaxArraySize=3
KillWait=5
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES State=UP PriorityTier=1
PartitionName=gentle Nodes=ALL State=UP PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
PartitionName=closed Nodes=ALL State=DOWN
"""


def slurm(*words):
    return subprocess.run(words, capture_output=True, text=True).stdout.strip()


def queue():
    return slurm("squeue", "--noheader", "--array", "--format=%i").split()


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])) or os.geteuid():
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, since it holds sockets
        log = stack.enter_context((tmp_path_factory.mktemp("slurm") / "daemons.log").open("w"))

        def start(*words):
            daemon = subprocess.Popen(words, stdout=log, stderr=log, cwd=folder)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        for name in ["state", "spool"]:
            (folder / name).mkdir()
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        host = socket.gethostname().partition(".")[0]
        text = CONFIGURATION.format(host=host, ports=free_ports(2), user=getpass.getuser(), folder=folder)
        (folder / "slurm.conf").write_text(text)
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(folder / "slurm.conf"))

        files = [f"--{name}-file={folder}/munge.{name}" for name in ["key", "pid", "seed"]]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files)
        wait_for((folder / "munge.sock").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_for(lambda: slurm("sinfo", "--noheader", "--partition=main", "--format=%T") == "idle")
        yield


@pytest.fixture
def on_slurm(cluster, monkeypatch):
    copy_stand_in()
    monkeypatch.setattr(Slurm, "poll_seconds", 0.3)
    yield ["--backend", "slurm"]
    slurm("scancel", f"--user={getpass.getuser()}")
    wait_for(lambda: not queue())


def test_arrays_run_report_failures_and_keep_text_as_text(on_slurm, capsys):
    flags = f"--fail-seed 2 --exp-name {shlex.quote(AWKWARD)}"
    assert sweep(flags, *on_slurm, "--env-ids", AWKWARD, seeds=4, output=AWKWARD) == 1

    assert "4 runs: 3 finished, 1 failed." in capsys.readouterr().out
    runs = folders(AWKWARD)
    assert [read(run, "args.json")["seed"] for run in runs] == [1, 2, 3, 4]  # two arrays, as MaxArraySize is 3
    assert {(read(run, "args.json")["env_id"], read(run, "args.json")["exp_name"]) for run in runs} == {(AWKWARD,) * 2}
    assert len({starts(run)[0]["SLURM_JOB_ID"] for run in runs}) == 4
    assert "RuntimeError: this seed fails" in (runs[1] / "output.log").read_text()
    assert not list(Path().rglob("pwned"))


@pytest.mark.slow
def test_a_job_finds_the_runner_of_a_clone(on_slurm):
    assert main(sweep_of_an_uninstalled_clone(*on_slurm)) == 0


def test_resource_flags_reach_slurm_and_typing_again_submits_nothing_twice(on_slurm, capsys):
    flags = [*on_slurm, "--detach", "--slurm-partition", "closed", "--slurm-minutes", "90", "--memory-gb", "2"]
    flags += ["--workers", "1", "--slurm-option", f"comment={AWKWARD}"]
    assert sweep("--num-threads 2", *flags, seeds=2) == 0
    description = slurm("scontrol", "show", "job", queue()[0])
    for setting in ["Partition=closed", "TimeLimit=01:30:00", "MinMemoryNode=2G", "CPUs/Task=2", "ArrayTaskThrottle=1"]:
        assert setting in description
    assert f"Comment={AWKWARD}" in description

    assert sweep("--num-threads 2", *flags, seeds=3) == 0
    assert len(queue()) == 3

    Path("s.py").unlink()  # neither of these needs the command
    assert main(["sweep", "--output-dir", "out", *on_slurm, "--status"]) == 0
    output = capsys.readouterr().out
    assert "3 runs: 3 queued." in output and "held up in the queue: Slurm: PartitionDown" in output
    assert main(["sweep", "--output-dir", "out", *on_slurm, "--cancel"]) == 0
    assert queue() == []


@pytest.mark.parametrize("warner", ["scancel", pytest.param("the clock", marks=pytest.mark.slow)])
def test_a_job_near_its_time_limit_saves_requeues_and_resumes(on_slurm, warner):
    Path("hold").touch()
    assert sweep("--hold-while hold", *on_slurm, "--detach", seeds=2) == 0
    wait_for(lambda: len(held()) == 2)
    job = max(queue())  # the array's last task, whose plain id would requeue its neighbour too
    if warner == "the clock":  # Slurm's next look at it, within 30 s, sends the warning
        slurm("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    else:
        slurm("scancel", "--signal=INT", job)
    wait_for(lambda: len(held()) == 1)
    assert read(folders()[1], "checkpoint.pt") == {"step": 5}
    Path("s.py").write_text("raise SystemExit('an edit reached a queued job')")
    Path("hold").unlink()
    wait_for(lambda: not queue())

    assert first_steps() == [[0], [0, 5]]
    assert read(folders()[1], "result.json")["global_step"] == 10
    assert re.search(r"Restarts=1\b", slurm("scontrol", "show", "job", job))


@pytest.mark.slow
@pytest.mark.parametrize(
    "partition", [pytest.param("main", marks=pytest.mark.slow), "gentle"]
)  # the last has a grace time
def test_a_preempted_job_saves_requeues_and_resumes(on_slurm, partition):
    Path("hold").touch()
    assert sweep("--hold-while hold", *on_slurm, "--detach", "--slurm-partition", partition) == 0
    (job,) = queue()
    wait_for(held)
    slurm("sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true")
    wait_for(lambda: not held())
    Path("hold").unlink()

    assert sweep("--hold-while hold", *on_slurm) == 0  # waits for the job that is already there
    assert first_steps() == [[0, 5]]
    assert {start["SLURM_JOB_ID"] for start in starts(folders()[0])} == {job}


@pytest.mark.slow
def test_a_closed_terminal_leaves_jobs_running_and_ctrl_c_saves_and_cancels_them(on_slurm):
    Path("hold").touch()
    words = sweep_words("--hold-while hold", *on_slurm, seeds=3)
    with in_background(words) as process:
        wait_for(lambda: len(held()) == 2)
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 129
    assert len(queue()) == 3

    with in_background(words) as process:
        assert "2 running, 1 queued" in process.stdout.readline()
        assert "Ctrl-C" in process.stdout.readline()
        press_ctrl_c(process)
        assert process.wait(60) == 130
    assert queue() == []
    assert [read(folder, "checkpoint.pt") for folder in folders()[:2]] == [{"step": 5}] * 2

    Path("hold").unlink()
    assert sweep("--hold-while hold", seeds=3) == 0  # another back end takes over
    assert first_steps() == [[0, 5], [0, 5], [0]]


@pytest.mark.slow
@pytest.mark.parametrize("canceller", ["the sweep", "scancel"])
def test_a_cancelled_job_may_take_longer_to_save_than_killwait(on_slurm, canceller):
    Path("hold").touch()
    assert sweep("--hold-while hold --save-seconds 10", *on_slurm, "--detach") == 0
    (job,), (folder,) = queue(), wait_for(held)
    if canceller == "scancel":  # the control
        slurm("scancel", job)
    else:
        assert main(["sweep", "--output-dir", "out", *on_slurm, "--cancel"]) == 0
    wait_for(lambda: not queue() and not is_alive(starts(folder)[0]["pid"]))
    assert (folder / "checkpoint.pt").exists() == (canceller == "the sweep")
    assert "JobState=CANCELLED" in slurm("scontrol", "show", "job", job)


@pytest.mark.slow
def test_a_second_ctrl_c_cancels_a_job_that_does_not_stop(on_slurm):
    Path("hold").touch()
    with in_background(sweep_words("--hold-while hold --save-seconds 600", *on_slurm)) as process:
        wait_for(held)
        wait_for(lambda: press_ctrl_c(process) or process.poll() is not None)
    wait_for(lambda: not queue(), seconds=60)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--slurm-partition", "nowhere"], "nvalid partition"),
        (["--gpus-per-run", "1"], "gres"),
        (["--slurm-option", "no-such-option=1"], "no-such-option"),
        (["--slurm-option", "comment=a\ntouch pwned"], "long options"),
        (["--slurm-option", "array=0-5"], "the sweep sets that itself"),
        (["--output-dir", "100%j"], "Slurm rewrites paths"),
    ],
)
def test_what_slurm_would_refuse_is_refused_before_anything_is_written(on_slurm, capsys, flags, complaint):
    assert_refused(capsys, sweep_words("", *on_slurm, *flags), complaint)
    assert queue() == []


def test_missing_sbatch(capsys, monkeypatch, tmp_path):
    copy_stand_in()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_refused(capsys, sweep_words("", "--backend", "slurm"), "needs sbatch")

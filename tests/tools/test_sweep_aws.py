"""`cleanrl sweep --backend aws`, against moto. moto runs no job, so the tests play Batch's scheduler.

Every request to Batch is held to AWS's documented limits.
"""

import fnmatch
import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import boto3
import pytest
from botocore.client import BaseClient
from cfnlint import api as cfn_lint
from cfnlint.decode import cfn_yaml
from moto import mock_aws
from moto.batch.models import BatchBackend
from moto.batch_simple.models import BatchSimpleBackend

from cleanrl.tools.cli import main
from cleanrl.tools.sweep import aws_job
from cleanrl.tools.sweep.aws import NEVER_STARTS, STACK_OUTPUTS
from cleanrl.tools.sweep.aws_storage import Storage
from sweep_aws_limits import CHECKS
from sweep_helpers import (
    AWKWARD,
    REPOSITORY,
    assert_own_modules_ran,
    assert_refused,
    copy_stand_in,
    first_steps,
    folders,
    held,
    read,
    snapshot,
    starts,
    sweep,
    sweep_of_an_uninstalled_clone,
    sweep_of_own_modules,
    sweep_words,
)
from sweep_metadata_stand_in import in_a_batch_job

pytestmark = pytest.mark.integration

AWS = ["--backend", "aws"]
TEMPLATE = REPOSITORY / "cloud/aws-batch.yaml"
NO_DOCKER = {"batch": {"use_docker": False}}


def create_stack(name, outputs, **parameters):
    """moto cannot deploy the real template, so this one has only its outputs."""
    outputs = {key: {"Value": value} for key, value in outputs.items()}
    declared = {key: {"Type": "String"} for key in parameters}
    body = json.dumps({"Parameters": declared, "Resources": {}, "Outputs": outputs})
    values = [{"ParameterKey": key, "ParameterValue": value} for key, value in parameters.items()]
    boto3.client("cloudformation").create_stack(StackName=name, TemplateBody=body, Parameters=values)


class Cloud:
    def __init__(self, monkeypatch):
        self.monkeypatch, self.requests, self.jobs = monkeypatch, [], []
        role = boto3.client("iam").create_role(RoleName="batch", AssumeRolePolicyDocument="{}")["Role"]["Arn"]
        batch = boto3.client("batch")
        machines = batch.create_compute_environment(computeEnvironmentName="spot", type="UNMANAGED", serviceRole=role)
        order = [{"order": 1, "computeEnvironment": machines["computeEnvironmentArn"]}]
        queue = batch.create_job_queue(jobQueueName="queue", state="ENABLED", priority=1, computeEnvironmentOrder=order)
        boto3.client("s3").create_bucket(Bucket="runs")
        self.secret = boto3.client("secretsmanager").create_secret(Name="wandb", SecretString="very-secret")["ARN"]
        outputs = {"JobQueue": queue["jobQueueArn"], "Bucket": "runs", "Image": "registry/onefile-rl:latest"}
        outputs |= {"JobRole": role, "ExecutionRole": role}
        create_stack("onefile-rl", outputs, InstanceTypes="c6i,m6a", MaxvCpus="64")
        create_stack("with-wandb", outputs | {"WandbSecret": self.secret}, InstanceTypes="c6i, g5")

        send = BaseClient._make_api_call

        def check_and_send(client, operation, request):
            if client.meta.service_model.service_name == "batch":
                CHECKS[operation](request)
            self.requests.append((operation, request))
            return send(client, operation, request)

        def leave_in_queue(backend, include_start_attempt, job):
            backend.backend._jobs[job.job_id] = job
            job.status = "RUNNABLE" if include_start_attempt else "PENDING"
            self.jobs += [job] if include_start_attempt else []

        def terminate(backend, job_id, reason):
            for job in backend._jobs.values():
                if job_id in (job.job_id, job.job_id.partition(":")[0]) and job.status != "SUCCEEDED":
                    job.status, job.job_stopped_reason = "FAILED", reason

        monkeypatch.setattr(BaseClient, "_make_api_call", check_and_send)
        monkeypatch.setattr(BatchSimpleBackend, "_mark_job_as_finished", leave_in_queue)
        monkeypatch.setattr(BatchBackend, "terminate_job", terminate)

    def sent(self, operation):
        return [request for name, request in self.requests if name == operation]

    def waiting(self):
        return [job for job in self.jobs if job.status == "RUNNABLE"]

    def attempt(self, job):
        """Do what the job's container would, and apply its retry strategy to the exit status."""
        assert job.job_definition.container_properties["command"] == ["python", "-m", aws_job.__name__]
        with self.monkeypatch.context() as container:
            for variable in job.container_overrides["environment"]:
                container.setenv(variable["name"], variable["value"])
            if "index" in job.array_properties:
                container.setenv("AWS_BATCH_JOB_ARRAY_INDEX", str(job.array_properties["index"]))
            status = aws_job.main()
        outcome = {"onExitCode": str(status), "onStatusReason": "Essential container in task exited"}
        job.status = "SUCCEEDED" if status == 0 else "RUNNABLE" if is_retried(job, outcome) else "FAILED"
        job.job_stopped_reason = outcome["onStatusReason"]
        return status

    def run_all(self):
        return [self.attempt(job) for job in self.waiting()]


def is_retried(job, outcome):
    for rule in job.job_definition.retry_strategy["evaluateOnExit"]:
        if all(fnmatch.fnmatchcase(outcome.get(key, ""), rule[key]) for key in rule.keys() - {"action"}):
            return rule["action"].upper() == "RETRY"
    return True


@pytest.fixture
def cloud(monkeypatch):
    copy_stand_in()
    with mock_aws(config=NO_DOCKER):
        yield Cloud(monkeypatch)


def status(*further, output="out"):
    return main(["sweep", "--output-dir", output, *AWS, "--status", *further])


def test_jobs_run_results_are_fetched_and_text_stays_text(cloud, monkeypatch, capsys):
    monkeypatch.setattr("cleanrl.tools.sweep.main.pause", lambda *_, **__: cloud.run_all())
    Path("tuned.toml").write_text("learning-rate = 0.1")
    flags = f"--fail-seed 2 --config tuned.toml --exp-name {shlex.quote(AWKWARD + ' Ref::x')}"
    assert sweep(flags, *AWS, "--env-ids", AWKWARD, seeds=3, output=AWKWARD) == 1

    output = capsys.readouterr().out
    assert "92.0 +/- 1.41" in output and "1 failed: exit status 1: RuntimeError: this seed fails" in output
    assert [job.status for job in cloud.jobs] == ["SUCCEEDED", "FAILED", "SUCCEEDED"]
    for seed, folder in enumerate(folders(AWKWARD), start=1):
        args = read(folder, "args.json")
        assert (args["seed"], args["env_id"], args["exp_name"]) == (seed, AWKWARD, AWKWARD + " Ref::x")
        assert "Training on" in (folder / "output.log").read_text()
        assert not (folder / "checkpoint.pt").exists()

    # Only the failed run goes again, and not as an array, which needs two.
    before = snapshot(folders(AWKWARD)[0])
    assert sweep(flags, *AWS, "--env-ids", AWKWARD, seeds=3, output=AWKWARD) == 1
    assert [request.get("arrayProperties") for request in cloud.sent("SubmitJob")] == [{"size": 3}, None]
    assert len(cloud.sent("RegisterJobDefinition")) == 1
    assert snapshot(folders(AWKWARD)[0]) == before

    status("--aws-fetch-checkpoints", output=AWKWARD)
    assert read(folders(AWKWARD)[0], "checkpoint.pt") == {"step": 10}


@pytest.mark.parametrize("warning", ["a spot notice", pytest.param("SIGTERM", marks=pytest.mark.slow)])
def test_a_reclaimed_job_saves_is_retried_and_resumes(cloud, monkeypatch, warning):
    hold = Path("hold").resolve()
    hold.touch()
    assert sweep(f"--hold-while {hold}", *AWS, "--detach") == 0
    (job,) = cloud.jobs
    assert is_retried(job, {"onStatusReason": "Host EC2 (instance i-0abc) terminated."})

    # The notice comes once an upload in mid-run has shown that the script is at half time.
    upload = Storage.upload

    def upload_and_reclaim(storage, folder):
        upload(storage, folder)
        if held(storage.root) and warning == "SIGTERM":
            os.kill(os.getpid(), signal.SIGTERM)
        elif held(storage.root):
            service.has_notice = True

    with in_a_batch_job(monkeypatch) as service, monkeypatch.context() as patch:
        patch.setattr(aws_job, "UPLOAD_SECONDS", 0)
        patch.setattr(Storage, "upload", upload_and_reclaim)
        assert cloud.run_all() == [143]
    hold.unlink()
    assert cloud.run_all() == [0]
    assert status() == 0
    assert first_steps() == [[0, 5]]
    assert len((folders()[0] / "metrics.jsonl").read_text().splitlines()) == 10


def test_an_upload_cut_off_at_any_file_leaves_a_run_that_resumes(cloud):
    sweep()
    (folder,) = folders()
    storage = Storage(boto3.client("s3"), "runs", "sweep", Path("out"))
    storage.upload(folder.relative_to("out").as_posix())
    names = [Path(request["Key"]).name for request in cloud.sent("PutObject")]
    assert (names[:2], names[-2:]) == (["meta.json", "args.json"], ["checkpoint.pt", "result.json"])
    assert "metrics.jsonl" in names and ".lock" not in names

    (folder / "output.log").write_text("more")
    storage.upload(folder.relative_to("out").as_posix())
    assert [Path(request["Key"]).name for request in cloud.sent("PutObject")] == [*names, "output.log"]


def test_a_populations_result_is_sent_after_those_of_its_learners(cloud):
    for folder in ["out/a/run/learner-0", "out/a/run", "out/a/run/learner-1"]:
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "result.json").write_text("{}")
    Storage(boto3.client("s3"), "runs", "sweep", Path("out")).upload("a/run")
    assert cloud.sent("PutObject")[2]["Key"] == "sweep/a/run/result.json"


def test_a_run_that_was_stopped_here_goes_on_there(cloud):
    sweep()
    (folders()[0] / "result.json").unlink()
    (folders()[0] / "checkpoint.pt").write_text('{"step": 7}')
    sweep("", *AWS, "--detach")
    cloud.run_all()
    status()
    assert first_steps() == [[0, 7]]


def test_results_outlive_the_local_folder_and_can_be_fetched_elsewhere(cloud):
    sweep("", *AWS, "--detach", "--aws-prefix=shared", seeds=2)
    cloud.run_all()
    boto3.client("s3").put_object(Bucket="runs", Key="shared/a/../../escaped", Body=b"")
    shutil.rmtree("out")
    assert sweep("", *AWS, "--aws-prefix=shared", seeds=2, output="elsewhere") == 0
    assert [read(folder, "result.json")["eval_returns"] for folder in folders("elsewhere")] == [[100, 102], [101, 103]]
    assert len(cloud.sent("SubmitJob")) == 1
    assert not Path("escaped").exists()


def test_an_edited_script_and_included_files_reach_the_jobs(cloud):
    Path("mine").mkdir()
    Path("mine/task.py").write_text("print('my own task')")
    Path("s.py").write_text("import mine.task\n" + Path("s.py").read_text())
    sweep("", *AWS, "--detach", "--aws-include", "mine")
    shutil.rmtree("mine")
    assert cloud.run_all() == [0]
    status()
    assert "my own task" in (folders()[0] / "output.log").read_text()


@pytest.mark.slow
def test_an_environments_class_and_a_wrapper_that_are_included_reach_the_jobs(cloud):
    assert main(sweep_of_own_modules(*AWS, "--detach", "--aws-include", "task.py", "mine.py")) == 0
    Path("task.py").unlink()
    Path("mine.py").unlink()
    assert (cloud.run_all(), status()) == ([0], 0)
    assert_own_modules_ran()


def test_a_job_finds_the_runner_of_a_clone(cloud):
    assert main(sweep_of_an_uninstalled_clone(*AWS, "--detach")) == 0
    assert cloud.run_all() == [0]


@pytest.mark.slow
def test_two_thousand_runs_are_one_small_request(cloud, capsys):
    grid = ["--grid", "learning-rate", *[f"{number}e-4" for number in range(1, 11)]]
    flags = [*AWS, "--detach", *grid, "--env-ids", *[f"Game{number}-v5" for number in range(20)]]
    assert sweep("", *flags, seeds=10) == 0
    (request,) = cloud.sent("SubmitJob")
    assert request["arrayProperties"] == {"size": 2000}
    assert len(json.dumps(request)) < 1000

    assert cloud.attempt(cloud.jobs[1999]) == 0
    cloud.jobs[0].status = "RUNNING"
    assert sweep("", *flags, seeds=10) == 0
    assert "2,000 runs: 1 finished, 1 running, 1,998 queued." in capsys.readouterr().out
    args = read(folders()[0], "args.json")
    assert (args["learning_rate"], args["env_id"], args["seed"]) == (1e-3, "Game19-v5", 10)
    assert len(cloud.sent("SubmitJob")) == 1

    assert main(["sweep", "--output-dir=out", *AWS, "--cancel"]) == 0
    assert (len(cloud.sent("TerminateJob")), cloud.waiting()) == (1, [])


def test_more_runs_than_an_array_holds(cloud, monkeypatch):
    monkeypatch.setattr(BatchSimpleBackend, "submit_job", lambda *_, **__: ("name", "id", "arn"))  # moto is slow
    assert sweep("", *AWS, "--detach", seeds=10_001) == 0
    assert [request.get("arrayProperties") for request in cloud.sent("SubmitJob")] == [{"size": 10_000}, None]


def test_ctrl_c_stops_this_commands_jobs_and_no_others(cloud, monkeypatch):
    sweep("", *AWS, "--detach", seeds=3)
    monkeypatch.setattr("cleanrl.tools.sweep.main.pause", lambda *_, **__: os.kill(os.getpid(), signal.SIGINT))
    assert sweep("", *AWS, seeds=2) == 130
    assert [job.status for job in cloud.jobs] == ["FAILED", "FAILED", "RUNNABLE"]
    assert status() == 0  # stopped, which is no failure


def test_batchs_reason_is_shown_for_a_job_that_never_started(cloud, capsys):
    sweep("", *AWS, "--detach")
    cloud.jobs[0].status, cloud.jobs[0].job_stopped_reason = "FAILED", "CannotPullContainerError"
    assert status() == 1
    assert "1 failed: AWS Batch: CannotPullContainerError" in capsys.readouterr().out

    sweep("", *AWS, "--detach")
    cloud.run_all()
    assert status() == 0


@pytest.mark.parametrize(
    ("seeds", "cause"), [(1, "EC2_INSTANCE_CONFIGURATION_UNSUPPORTED"), (3, "JOB_RESOURCE_REQUIREMENT")]
)
def test_a_job_that_no_instance_can_take_is_explained_and_ended(cloud, monkeypatch, capsys, seeds, cause):
    monkeypatch.setattr("cleanrl.tools.sweep.main.pause", lambda *_, **__: None)
    reason = f"MISCONFIGURATION:{cause} - and a sentence about that"
    sweep("", *AWS, "--detach", seeds=seeds)
    cloud.jobs[0].job_stopped_reason = reason
    assert status() == 0
    assert f"1 held up in the queue: AWS Batch: {reason}" in capsys.readouterr().out
    assert cloud.sent("TerminateJob") == []

    assert sweep("", *AWS, seeds=seeds) == 1
    assert f"{seeds} failed: AWS Batch: {reason}" in capsys.readouterr().out
    assert cloud.waiting() == []


@pytest.mark.slow
def test_a_wait_for_capacity_is_explained_once_and_goes_on(cloud, monkeypatch, capsys):
    turns = iter([lambda: None, cloud.run_all])
    monkeypatch.setattr("cleanrl.tools.sweep.main.pause", lambda *_, **__: next(turns)())
    sweep("", *AWS, "--detach")
    cloud.jobs[0].job_stopped_reason = "CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY"
    assert sweep("", *AWS) == 0
    assert capsys.readouterr().out.count("Queued runs are held up: AWS Batch: CAPACITY:INSUFFICIENT") == 1


def test_resources_and_the_secrets_address_are_in_the_definition_and_the_key_is_nowhere(cloud, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", "very-secret")
    resources = ["--cores-per-run=4", "--memory-gb=16", "--gpus-per-run=1", "--image=mine:2"]
    assert sweep("", *AWS, "--detach", "--track", "--aws-stack=with-wandb", *resources) == 0
    container = cloud.sent("RegisterJobDefinition")[0]["containerProperties"]
    assert container["secrets"] == [{"name": "WANDB_API_KEY", "valueFrom": cloud.secret}]
    resources = {entry["type"]: entry["value"] for entry in container["resourceRequirements"]}
    assert (container["image"], resources) == ("mine:2", {"VCPU": "4", "MEMORY": "16384", "GPU": "1"})

    cloud.run_all()
    status("--aws-stack=with-wandb")
    assert (read(folders()[0], "args.json")["track"], starts(folders()[0])[0]["OMP_NUM_THREADS"]) == (True, "4")
    s3 = boto3.client("s3")
    stored = [s3.get_object(Bucket="runs", Key=request["Key"])["Body"].read() for request in cloud.sent("PutObject")]
    assert "very-secret" not in str([cloud.requests, stored, snapshot(), capsys.readouterr()])


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--aws-stack", "other"], "other does not exist"),
        (["--aws-stack", "unrelated"], "has no output JobQueue"),
        (["--track"], "WandbSecretArn"),
        (["--gpus-per-run", "1"], "InstanceTypes=c6i,m6a,g5"),
        (["--cores-per-run", "96"], "MaxvCpus=64"),
        (["--image", "my image"], "not an image's name"),
        (["--aws-prefix", "a/../b"], "use up to 128"),
        (["--aws-include", "../s.py"], "below the working directory"),
    ],
)
def test_bad_input(cloud, capsys, flags, complaint):
    create_stack("unrelated", {})
    assert_refused(capsys, sweep_words("", *AWS, *flags), complaint)
    assert cloud.sent("PutObject") + cloud.sent("RegisterJobDefinition") + cloud.sent("SubmitJob") == []


@pytest.mark.parametrize(("missing", "complaint"), [("KEY", "no AWS credentials"), ("REGION", "needs a region")])
def test_absent_credentials_or_region(capsys, monkeypatch, missing, complaint):
    copy_stand_in()
    settings = {"ACCESS_KEY_ID": "testing", "SECRET_ACCESS_KEY": "testing", "DEFAULT_REGION": "us-east-1"}
    settings |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull, "EC2_METADATA_DISABLED": "true"}
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in settings.items():
        if missing not in name:
            monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("BOTO_CONFIG", os.devnull)
    with mock_aws(config=NO_DOCKER | {"core": {"mock_credentials": False}}):
        assert_refused(capsys, sweep_words("", *AWS), complaint)


def test_the_template_fits_cloudformations_schemas_and_has_the_outputs_that_a_sweep_reads():
    assert cfn_lint.lint(TEMPLATE.read_text()) == []
    assert set(cfn_yaml.load(TEMPLATE)["Outputs"]) == {*STACK_OUTPUTS, "WandbSecret"}


def test_the_template_limits_the_wait_of_a_blocked_job_and_lets_containers_see_spot_notices():
    resources = cfn_yaml.load(TEMPLATE)["Resources"]
    limits = resources["JobQueue"]["Properties"]["JobStateTimeLimitActions"]
    reasons = {*NEVER_STARTS, "CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY"}
    reasons.remove("MISCONFIGURATION:EC2_INSTANCE_CONFIGURATION_UNSUPPORTED")  # AWS documents no action for it
    assert {limit["Reason"] for limit in limits} == reasons
    assert all(600 <= limit["MaxTimeSeconds"] <= 86_400 for limit in limits)
    options = resources["LaunchTemplate"]["Properties"]["LaunchTemplateData"]["MetadataOptions"]
    assert (options["HttpTokens"], options["HttpPutResponseHopLimit"]) == ("required", 2)

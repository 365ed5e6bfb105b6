"""The limits that AWS documents for Batch's requests. moto enforces hardly any of them.

Sizes are from https://docs.aws.amazon.com/batch/latest/userguide/service_limits.html, and the rest from the API
reference that botocore bundles. botocore itself checks names, types and required fields.
"""

import json
import re


def check_submit_job(request):
    assert len(json.dumps(request)) <= 30 * 1024
    assert re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}", request["jobName"])
    if "arrayProperties" in request:
        assert 2 <= request["arrayProperties"]["size"] <= 10_000
    for variable in request["containerOverrides"]["environment"]:
        assert not variable["name"].startswith("AWS_BATCH")


def check_register_job_definition(request):
    assert len(json.dumps(request)) <= 24 * 1024
    assert re.fullmatch(r"[A-Za-z0-9_-]{1,128}", request["jobDefinitionName"])
    container, retries = request["containerProperties"], request["retryStrategy"]
    assert 1 <= len(container["image"]) <= 255
    resources = {entry["type"]: int(entry["value"]) for entry in container["resourceRequirements"]}
    assert resources["VCPU"] >= 1 and resources["MEMORY"] >= 4 and resources.get("GPU", 1) >= 1
    for secret in container.get("secrets", []):
        assert secret["valueFrom"].startswith("arn:") and container["executionRoleArn"]
    assert 1 <= retries["attempts"] <= 10
    assert len(retries["evaluateOnExit"]) <= 5
    for rule in retries["evaluateOnExit"]:
        assert rule["action"] in ("RETRY", "EXIT")
        assert re.fullmatch(r"\d{0,511}\*?", rule.get("onExitCode", ""))
        for pattern in [rule.get("onReason", ""), rule.get("onStatusReason", "")]:
            assert re.fullmatch(r"[A-Za-z0-9.: \t]{0,511}\*?", pattern)


def check_describe_jobs(request):
    assert 1 <= len(request["jobs"]) <= 100


def check_list_jobs(request):
    assert len(request.keys() & {"jobQueue", "arrayJobId", "multiNodeJobId"}) == 1
    assert "jobStatus" in request  # or only running jobs are listed


def check_terminate_job(request):
    assert 1 <= len(request["reason"]) <= 1024


def check_describe_job_definitions(request):
    assert re.fullmatch(r"[A-Za-z0-9_-]{1,128}", request["jobDefinitionName"])


# A call that is not listed here fails its test.
CHECKS = {
    "SubmitJob": check_submit_job,
    "RegisterJobDefinition": check_register_job_definition,
    "DescribeJobs": check_describe_jobs,
    "ListJobs": check_list_jobs,
    "TerminateJob": check_terminate_job,
    "DescribeJobDefinitions": check_describe_job_definitions,
}

"""A manifest that is run on Kubernetes keeps its fields, and its tasks are followed under them."""

import re
from pathlib import Path

import pytest
import yaml

import gpulane
from tests.harness import until

pytestmark = pytest.mark.pool("kubernetes")

IMAGE = "nvidia/cuda:8.0-runtime"


def job_of(script, metadata=(), pod=(), main=(), **spec):
    main = {
        "name": "train",
        "image": IMAGE,
        "command": ["sh", "-c"],
        "args": [script],
        **dict(main),
    }
    spec["template"] = {"spec": {"restartPolicy": "OnFailure", "containers": [main], **dict(pod)}}
    metadata = {"name": "a", **dict(metadata)}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def indexed(count):
    return {"completionMode": "Indexed", "completions": count, "parallelism": count}


def submit(user, *documents):
    user.write("job.yaml", yaml.safe_dump_all(documents))
    done = user.gpulane("submit", "job.yaml")
    assert "carry over" not in done.stderr
    return done.stdout.strip()


def test_it_runs_in_its_namespace_with_its_other_objects_and_again_as_saved(user, space):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "key"}}
    secret["stringData"] = {"KEY": "hunter2"}
    main = {"workingDir": "/etc", "envFrom": [{"secretRef": {"name": "key"}}]}
    main["env"] = [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]
    script = 'echo "$JOB_COMPLETION_INDEX $PWD $NODE $KEY"'
    manifest = job_of(script, {"namespace": space.name}, main=main, **indexed(2))
    user.env["GPULANE_TARGET"] = "kubernetes"
    user.write("typo.yaml", yaml.safe_dump_all([secret, manifest]).replace("envFrom", "envfrom"))
    assert "envfrom" in user.gpulane("submit", "typo.yaml", code=2).stderr and not space.names()
    job = submit(user, secret, manifest)
    preview = user.json("submit", "--dry-run", "job.yaml")["files"]
    assert "name: key" in preview["objects.yaml"] and "hunter2" not in str(preview)
    user.gpulane("wait", job)
    assert user.status(job)["native_id"].startswith(f"{space.name}/")
    assert user.gpulane("logs", job).stdout == "0 /etc gpu1 hunter2\n1 /etc gpu1 hunter2\n"

    user.write("plain.yaml", yaml.safe_dump(job_of("echo saved", suspend=True)))
    space.kubectl("create", f"--filename={user.folder}/plain.yaml")
    user.write("saved.yaml", space.kubectl("get", "job/a", "-o=yaml").replace("suspend: true", ""))
    assert user.gpulane("run", "saved.yaml").stdout == "saved\n"


def test_no_script_of_gpulane_s_changes_a_variable_of_the_container(user, space):
    scripts = "\n".join(path.read_text() for path in Path(gpulane.__file__).parent.rglob("*.sh"))
    names = set(re.findall(r"\$\{?(?!gpulane_)([a-z]\w*)", scripts))
    assert {"unit", "size"} <= names
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "mine"}}
    secret["stringData"] = dict.fromkeys(names, "mine")
    main = {"envFrom": [{"secretRef": {"name": "mine"}}]}
    job = submit(user, secret, job_of("env", main=main))
    user.gpulane("wait", job)
    lines = user.gpulane("logs", job).stdout.splitlines()
    assert {f"{name}=mine" for name in names} - set(lines) == set()


def test_a_queue_may_suspend_it_and_resume_it(user, space):
    labels = {"labels": {"example.org/queue": "lab"}}
    script = "echo admitted; until [ -e /tmp/go ]; do sleep 0.2; done"
    job = submit(user, job_of(script, labels, suspend=True))
    [sent] = space.get("jobs", "--selector=example.org/queue=lab")
    assert sent["spec"]["suspend"] and user.status(job)["state"] == "pending"
    name, waiter = "job/" + sent["metadata"]["name"], user.start("wait", job)
    for flag, state in [("false", "running"), ("true", "pending"), ("false", "running")]:
        space.kubectl("patch", name, "-p", f'{{"spec": {{"suspend": {flag}}}}}')
        user.until_state(job, state)
        if state == "running":
            space.until_printed("admitted")
    space.kubectl("exec", name, "-c=main", "--", "touch", "/tmp/go")
    assert waiter.wait(120) == 0
    assert user.gpulane("logs", job).stdout == "admitted\n" * 2


@pytest.mark.parametrize("was_evicted", [False, True])
def test_it_may_be_resumed_before_its_pod_has_gone(user, space, was_evicted):
    job = submit(user, job_of("echo admitted; until [ -e /tmp/go ]; do sleep 0.2; done"))
    user.until_state(job, "running")
    if was_evicted:
        space.evict("-l=job-name")
        until(lambda: is_running(user.status(job)["tasks"][0], attempt=2), "the second attempt")
        until(lambda: len(space.get("pods", "-l=job-name")) == 1, "the evicted Pod to go")
    [old] = space.kubectl("get", "pods", "-l=job-name", "-o=name").split()
    space.kubectl("patch", old, "-p", '{"metadata": {"finalizers": ["example.org/linger"]}}')
    try:
        space.suspend(True)
        space.kubectl("wait", old, "--for=jsonpath={.status.phase}=Failed", "--timeout=120s")
        space.suspend(False)
        running = ["-l=job-name", "--field-selector=status.phase=Running"]
        assert user.status(job)["state"] in ("pending", "running")
        [new] = until(lambda: space.get("pods", *running), "the next Pod")
        user.until_state(job, "running")
        space.kubectl("exec", new["metadata"]["name"], "-c=main", "--", "touch", "/tmp/go")
        user.until_state(job, "succeeded")
    finally:
        space.kubectl("patch", old, "--type=merge", "-p", '{"metadata": {"finalizers": null}}')
    assert user.gpulane("logs", job).stdout.startswith("admitted\n")


def test_a_pod_that_is_deleted_after_a_resumption_fails_its_task(user, space):
    job = submit(user, job_of("sleep 600", suspend=True))
    [name] = space.names("jobs")
    space.wait(name, "--for=condition=Suspended")
    space.suspend(False)
    user.until_state(job, "running")
    space.kubectl("delete", "pods", "-l=job-name", "--wait=false")
    assert "its Pod was deleted" in user.until_state(job, "failed")["reason"]


def is_running(task, attempt):
    return (task["state"], task["attempt"]) == ("running", attempt)


def test_its_result_outlives_its_time_to_live(user, space):
    job = submit(user, job_of("echo brief; exit 3", ttlSecondsAfterFinished=0))
    until(lambda: not space.names("jobs") and len(space.names("pods")) == 1, "the Job to go")
    user.gpulane("wait", job, code=3)
    assert user.gpulane("logs", job).stdout == "brief\n"

    space.name_as_target(user, "--keep-logs", "never")
    done = user.gpulane("run", "job.yaml", code=3)
    assert done.stdout == "brief\n" and "once gpulane has read the results" in done.stderr
    until(lambda: not space.names("jobs,secrets"), "the Jobs to go")


def test_its_failure_policy_decides_what_runs_again(user, space):
    def rule(action, code):
        test = {"containerName": "train", "operator": "In", "values": [code]}
        return {"action": action, "onExitCodes": test}

    script = """echo $GPULANE_TASK.$GPULANE_ATTEMPT
    case $GPULANE_TASK.$GPULANE_ATTEMPT in 0.1) exit 75;; 0.2) exit 42;; *) sleep 600;; esac"""
    policy = {"rules": [rule("Ignore", 75), rule("FailJob", 42)]}
    job = submit(user, job_of(script, podFailurePolicy=policy, backoffLimit=5, **indexed(2)))
    user.gpulane("wait", job, code=42)
    assert user.gpulane("logs", job).stdout == "0.1\n0.2\n1.1\n"
    assert "Kubernetes ended its Job" in user.status(job)["tasks"][1]["reason"]


def test_its_success_policy_ends_the_other_tasks(user, space):
    script = '[ "$JOB_COMPLETION_INDEX" = 0 ] || sleep 600'
    policy = {"rules": [{"succeededIndexes": "0"}]}
    job = submit(user, job_of(script, successPolicy=policy, **indexed(2)))
    user.gpulane("wait", job, code=130)
    first, second = user.status(job)["tasks"]
    assert (first["state"], second["state"]) == ("succeeded", "cancelled")
    assert "successPolicy" in second["reason"]

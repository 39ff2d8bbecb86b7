import hashlib
import json
import os

import pytest

from tests.harness import until

pytestmark = pytest.mark.pool("kubernetes")

IS_DEFAULT = "storageclass.kubernetes.io/is-default-class"


def digest(path):
    return hashlib.sha256(path.read_bytes()).digest()


@pytest.fixture(params=[True, False], ids=["claim", "no-storage-class"])
def has_class(request, bed):
    def mark(is_default):
        bed.pool.kubectl("annotate", "--overwrite", "sc/standard", f"{IS_DEFAULT}={is_default}")

    mark(str(request.param).lower())
    yield request.param
    mark("true")


def test_large_files_travel_with_no_client_and_no_gpu_held(user, student, has_class):
    source = user.write("big.bin", os.urandom(110 << 20))
    job = user.submit(
        "--input", "big.bin", "--output", "copy.bin", "-c", "echo hi; cp big.bin copy.bin"
    )
    student.kubectl("wait", "--for=condition=Complete", "jobs", "--all", "--timeout=120s")
    [waiting] = student.get("pods", "--field-selector=status.phase=Running")
    assert "nvidia.com/gpu" not in waiting["spec"]["containers"][0]["resources"]["limits"]
    assert len(student.get("pvc")) == has_class

    student.kubectl("delete", "pods", "-l=job-name")  # before any client has seen the log
    assert user.gpulane("logs", job).stdout == "hi\n"
    assert user.status(job)["tasks"][0]["gpus"]
    if has_class:
        student.kubectl("delete", "pod", waiting["metadata"]["name"])
    user.gpulane("fetch", job)
    assert digest(user.folder / "copy.bin") == digest(source)
    until(lambda: len(student.names("pvc")) == has_class, "only a claim to stay")
    user.gpulane("fetch", job, "--to", "again")
    assert digest(user.folder / "again/copy.bin") == digest(source)
    user.gpulane("clean")
    until(lambda: not student.names(), "the job's objects to go")


def test_cancel_keeps_the_checkpoint_and_leaves_nothing(user, space):
    script = """trap 'echo saved | tee state' TERM; echo up
    while :; do env -i /bin/sleep 600 & wait; done"""
    job = user.submit(
        "--array", "3", "--time", "1h", "--grace", "3s", "--output", "state", "-c", script
    )
    user.until_output(job, "up\nup\n")
    user.gpulane("cancel", job)
    assert space.names("jobs,pods") == []
    assert user.status(job)["state"] == "cancelled"
    assert len(user.json("fetch", job)["files"]) == 2
    assert user.gpulane("logs", job).stdout == "up\nsaved\n" * 2
    until(lambda: not space.names(), "the claim and the Secrets to go")


@pytest.mark.parametrize("megabytes", [0, 40], ids=["small", "large"])
def test_a_retry_gets_its_inputs_and_its_folder_again(user, space, megabytes):
    user.write("in.txt", "input\n")
    user.write("set/a.txt", "data\n")
    script = f"""cat in.txt set/a.txt; [ -e state ] && cat state && exit
    echo saved >state; head -c {megabytes << 20} /dev/zero >big; exit 1"""
    user.gpulane("run", "--input", "in.txt", "--data", "set", "-c", script, code=1)
    assert [file["path"] for file in user.json("files", "last")] == ["big", "state"]
    is_here = any(user.home.glob("**/work/0/big"))
    assert is_here == (not megabytes)  # What is large stays in the claim.
    user.gpulane("retry", "last")
    user.gpulane("wait", "last")
    assert user.gpulane("logs", "last").stdout == "input\ndata\n" * 2 + "saved\n"
    assert user.json("files", "last")[0]["size"] == megabytes << 20
    assert "only copy" in user.gpulane("clean").stderr
    user.gpulane("clean", "--force")
    until(lambda: not space.names(), "the job's objects to go")


def test_what_a_task_writes_in_its_image_s_folder_is_kept_and_can_be_read_meanwhile(user, space):
    script = """pwd; ls python3*/os.py >/dev/null || exit 9; [ -e done ] && rm gone && exit
    mkdir "a b"; echo 1 >"a b/it's"; touch -t 200001010000 "a b/it's" gone; echo ready
    until [ -e /tmp/go ]; do sleep 0.2; done; echo 2 >done; exit 1"""
    main = {"name": "main", "workingDir": "/usr/lib"}
    native = {"kubernetes": json.dumps({"spec": {"containers": [main]}})}
    user.write("job.yaml", json.dumps({"command": script, "native": native}))
    job = user.submit("job.yaml")
    user.until_output(job, "/usr/lib\nready\n")
    user.gpulane("fetch", job, "a b")
    assert user.read("a b/it's") == "1\n"
    space.in_task("touch /tmp/go")
    user.gpulane("wait", job, code=1)
    user.gpulane("retry", job)
    user.gpulane("wait", job)
    assert [file["path"] for file in user.json("files", job)] == ["a b/it's", "done"]


def add_volume(space, path, **spec):
    """Add the one volume of the class that has the namespace's name."""
    spec |= {"capacity": {"storage": "20Gi"}, "accessModes": ["ReadWriteOnce"]}
    spec |= {"storageClassName": space.name, "hostPath": {"path": path}}
    space.create("v1", "PersistentVolume", space.name, spec=spec)


def test_a_claim_without_a_volume_says_why(user, space):
    space.name_as_target(user, "--storage-class", space.name)
    run = user.start("run", "-c", "true")
    told = next((line for line in run.stderr if "its claim has no volume yet" in line), "")
    assert f'"{space.name}" not found' in told


@pytest.mark.parametrize(
    "outdated",
    [
        "pod has unbound immediate PersistentVolumeClaims",
        "1 node(s) unavailable due to one or more pvc(s) bound to non-existent pv(s)",
    ],
    ids=["claim", "volume"],
)
def test_a_scheduler_that_has_missed_the_binding_of_the_claim_looks_again(user, space, outdated):
    """It misses one too seldom for a test, so it is given another reason to put the Pod aside."""

    def verdict():
        pods = space.get("pods")
        return "".join(c["message"] for pod in pods for c in pod["status"].get("conditions", ()))

    nowhere = {"matchExpressions": [{"key": space.name, "operator": "Exists"}]}
    add_volume(space, "/unused", nodeAffinity={"required": {"nodeSelectorTerms": [nowhere]}})
    space.name_as_target(user, "--storage-class", space.name)
    user.start("run", "--output", "a", "-c", "touch a")
    until(lambda: "node affinity" in verdict(), "the scheduler to put the file Pod aside")
    for _ in range(2):  # The first change may still meet the scheduler at work.
        status = {"status": {"conditions": [{"type": "PodScheduled", "message": outdated}]}}
        space.kubectl(
            "patch", *space.names("pods"), "--subresource=status", "-p", json.dumps(status)
        )
        until(lambda: "node affinity" in verdict(), "the scheduler to look again")


@pytest.fixture
def small_claim(bed, space, user):
    """Makes the target's claim one of 4 MiB."""
    disk = f"/tmp/{space.name}"
    bed.admin(f"mkdir {disk} && mount -t tmpfs -o size=4m none {disk}", host="gpu1")
    add_volume(space, disk)
    space.name_as_target(user, "--storage-class", space.name)


@pytest.mark.usefixtures("small_claim")
def test_in_a_full_claim_all_tasks_outputs_go_first(user):
    script = """head -c $((GPULANE_TASK == 3 ? 5000000 : 900000)) /dev/zero >model
    head -c 1500000 /dev/zero >scratch; echo 1 >note"""
    user.gpulane("run", "--array", "4", "--pack", "4", "--output", "model", "-c", script, code=125)
    *kept, large = user.status("last")["tasks"]
    assert [task["state"] for task in kept] == ["succeeded"] * 3
    assert all("left behind for lack of room: scratch" in task["reason"] for task in kept)
    assert large["state"] == "failed" and "lack of room: model" in large["reason"]
    files = [(file["task"], file["path"]) for file in user.json("files", "last")]
    assert files == [*((n, name) for n in range(3) for name in ("model", "note")), (3, "note")]


@pytest.mark.usefixtures("small_claim")
def test_a_folder_that_outgrows_the_claim_ends_the_resuming_and_spares_the_checkpoint(user):
    script = "head -c $((GPULANE_ATTEMPT == 1 ? 1000 : 5000000)) /dev/zero >state; sleep 600"
    errors = user.gpulane("run", "--time", "8s", "--resume", "5", "-c", script, code=124).stderr
    assert "no new Pod, since not all its files could be kept" in errors
    assert user.status("last")["tasks"][0]["attempt"] == 2
    assert [(file["path"], file["size"]) for file in user.json("files", "last")] == [
        ("state", 1000)
    ]


def test_a_claim_can_be_mounted(user, space):
    image = ["--image", user.bed.env["TEST_IMAGE"]]
    refusal = user.gpulane("submit", *image, "--mount", "data:/data", "--", "true", code=2).stderr
    assert "'data'" in refusal
    size = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    space.create("v1", "PersistentVolumeClaim", "data", spec=size)
    user.gpulane(
        "run", *image, "--mount", "data:/data", "-c", "mkdir /data/a; echo kept >/data/a/b"
    )
    done = user.gpulane("run", *image, "--mount", "data/a:/in:ro", "-c", "cat /in/b; ! touch /in/c")
    assert done.stdout == "kept\n"


def test_files_travel_in_a_namespace_with_restricted_pod_security(user, space):
    space.kubectl("label", "namespace", space.name, "pod-security.kubernetes.io/enforce=restricted")
    space.name_as_target(user, "--storage-class", "none")
    user.write("a.txt", "content")
    user.write(
        "job.yaml",
        """
        command: id -u; cp a.txt b.txt
        inputs: [a.txt]
        outputs: [b.txt]
        native:
          kubernetes:
          - "spec: {securityContext: {runAsNonRoot: true, runAsUser: 1000}}"
          - "spec: {securityContext: {seccompProfile: {type: RuntimeDefault}}}"
          - "spec: {containers: [{name: main, securityContext: {capabilities: {drop: [ALL]},
             allowPrivilegeEscalation: false}}]}"
        """,
    )
    assert user.gpulane("run", "job.yaml").stdout == "1000\n"
    assert user.read("b.txt") == "content"

"""A manifest is recorded and runs as under kubectl. `comparing` lists what tracking changes."""

import pytest
import yaml

from tests.harness import until
from tests.targets.kubernetes.comparing import (
    LOOK,
    assert_recorded_alike,
    assert_seen_alike,
    manifest,
    send,
)

pytestmark = pytest.mark.pool("kubernetes")

ONE_GPU = "resources: {limits: {nvidia.com/gpu: 1}}"
RUNNING = [
    manifest("unasked", "Pod"),  # A CUDA image gets every card.
    manifest(
        "variables",
        main="""
        resources: {limits: {nvidia.com/gpu: 1, cpu: 1500m}, requests: {cpu: 100m}}
        workingDir: /etc
        envFrom: [{configMapRef: {name: settings}}]
        args: ["$(RATE)", "$$(RATE)", "$(NONE)", "it's", "", "a\\n b\\n", "{{task}}", "$HOME \\\\"]
        env:
        - {name: CUDA_VISIBLE_DEVICES, value: "0"}
        - {name: CUDA_DEVICE_ORDER, value: FASTEST_FIRST}
        - {name: LD_LIBRARY_PATH, value: /opt/lib}
        - {name: FAST, value: "2 x $(RATE)"}
        - {name: log.level, value: "it's\\nhigh"}
        - {name: CPUS, valueFrom: {resourceFieldRef: {containerName: work, resource: limits.cpu}}}
        """,
        others="{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {RATE: '0.1'}}",
    ),
    manifest(
        "indexed",
        job="{completionMode: Indexed, completions: 2, parallelism: 5, backoffLimit: 0}",
        pod="{subdomain: ranks, securityContext: {runAsUser: 7}, activeDeadlineSeconds: 900}",
        main='args: ["$(JOB_COMPLETION_INDEX)"]',
    ),
    manifest(
        "two-containers",
        pod=f"""
        containers: [{{name: helper, image: "busybox:stable", command: ["true"], {ONE_GPU}}}]
        volumes: [{{name: shm, emptyDir: {{medium: Memory, sizeLimit: 100Mi}}}}]
        """,
        main=f"{{{ONE_GPU}, volumeMounts: [{{name: shm, mountPath: /dev/shm}}]}}",
    ),
    manifest(
        "init-gpu",
        pod=f'initContainers: [{{name: a, image: "busybox:stable", command: ["true"], {ONE_GPU}}}]',
        main="{image: 'localhost/shell-less:1', env: [{name: a-b, value: c}]}",
    ),
]
# No node can take these, which is not gpulane's to judge.
WAITING = [
    manifest("many", main="resources: {limits: {nvidia.com/gpu: 64, memory: 9Ti}}"),
    manifest(
        "renamed",
        job="{parallelism: 3, completions: 2, activeDeadlineSeconds: 3600, backoffLimit: 4}",
        main="resources: {requests: {nvidia.com/a100: 3}, limits: {nvidia.com/a100: 3}}",
    ),
    manifest(
        "slice",
        pod="""
        restartPolicy: OnFailure
        nodeSelector: {nvidia.com/gpu.product: NVIDIA-A30, cloud.google.com/gke-spot: "true"}
        tolerations: [{key: spot, operator: Equal, value: "yes", effect: NoExecute}]
        terminationGracePeriodSeconds: 77
        """,
        main="resources: {limits: {nvidia.com/mig-1g.10gb.me: 1, ephemeral-storage: 1500M}}",
    ),
    manifest(
        "affinity",
        job="""
        parallelism: 2
        podFailurePolicy:
          rules: [{action: FailJob, onExitCodes: {containerName: work, operator: In, values: [3]}}]
        """,
        pod="""
        affinity:
          nodeAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
              nodeSelectorTerms:
              - matchExpressions: [{key: nvidia.com/gpu.memory, operator: Gt, values: ["99999"]}]
              - matchExpressions: [{key: accelerator, operator: In, values: [big, bigger]}]
        """,
        main="{image: 'example.org/cuda-ppc64le:1', resources: {limits: {amd.com/gpu: 1}}}",
    ),
    manifest(
        "own-command",
        "Pod",
        pod="initContainers: [{name: a, image: a, resources: {limits: {memory: 1Gi, cpu: 2}}}]",
        main="{command: null, args: [--fast], resources: {limits: {nvidia.com/gpu.shared: 2}}}",
    ),
]
HEARING = """
import os, signal, subprocess, sys, time
child = subprocess.Popen(["sleep", "600"])
def heard(number, _):
    time.sleep(0.5)
    os.write(1, f"heard {number}, child {child.poll()}\\n".encode())
    if number == signal.SIGTERM:
        sys.exit(0)
for each in signal.SIGUSR1, signal.SIGHUP, signal.SIGTERM:
    signal.signal(each, heard)
print("listening", flush=True)
time.sleep(600)
"""


def test_a_manifest_is_recorded_and_runs_as_under_kubectl(user, space, plain):
    jobs = send(user, plain, RUNNING)
    assert_recorded_alike(plain, space, RUNNING)
    seen = assert_seen_alike(user, plain, jobs)
    assert [each[0]["cards"] for each in seen.values()] == [2, 1, 2, 1, -1]
    assert seen["variables"][0]["words"][:3] == ["0.1", "$(RATE)", "$(NONE)"]
    assert "job.batch/indexed" in space.names("jobs")  # Its Pods are found by that name.
    assert "a Job named indexed" in user.gpulane("submit", "indexed.yaml", code=2).stderr


def test_a_manifest_that_no_node_can_take_is_sent_all_the_same(user, space, plain):
    space.name_as_target(user, "--keep-logs", "never")
    send(user, plain, WAITING)
    assert_recorded_alike(plain, space, WAITING)
    assert {job["state"] for job in user.json("status")} == {"pending"}


def test_its_first_process_alone_gets_each_signal_once(user, space, plain):
    space.name_as_target(user, "--keep-logs", "never")
    [job] = send(user, plain, [manifest("hearing", script=HEARING)]).values()
    heard = "listening\nheard 10, child None\nheard 1, child None\nheard 15, child None\n"
    for each in (plain, space):
        [pod] = until(lambda each=each: each.get("pods", "-l=case"), "the Pod")
        place = [pod["metadata"]["name"], "-c", pod["spec"]["containers"][0]["name"]]
        for line, name in zip(heard.splitlines(), ("USR1", "HUP", "TERM"), strict=False):
            logs = ["-n", each.name, "logs", *place]
            until(lambda line=line, logs=logs: line in user.bed.pool.tries(*logs), line)
            user.bed.pool.tries("-n", each.name, "exec", *place, "--", "kill", f"-{name}", "1")
    plain.await_jobs("Complete")
    assert plain.kubectl("logs", "job/hearing") == heard
    user.gpulane("wait", job, code=None)
    assert user.gpulane("logs", job).stdout == heard


def test_a_retry_gives_each_task_its_own_index_under_the_same_name(user, space):
    space.name_as_target(user, "--keep-logs", "never")
    script = LOOK + "sys.exit(sys.argv[1] == '1' and os.environ['GPULANE_ATTEMPT'] == '1')"
    main = """
    args: ["$(JOB_COMPLETION_INDEX)", "$(RANK)", "$(SHARD)"]
    env:
    - name: RANK
      valueFrom:
        fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
    - {name: SHARD, value: part-$(RANK)}
    """
    job = "{completionMode: Indexed, completions: 2, parallelism: 2}"
    objects = manifest("ranks", job=job, pod="subdomain: ranks", main=main, script=script)
    user.write("job.yaml", yaml.safe_dump_all(objects))
    user.gpulane("run", "job.yaml", code=1)
    user.gpulane("retry", "last")
    user.gpulane("wait", "last")
    output = user.gpulane("logs", "last", "--task", "1").stdout.splitlines()[-1]
    assert '"words": ["1", "1", "part-1"]' in output and '"SHARD": "part-1"' in output
    assert user.status("last")["native_id"] == f"{space.name}/ranks"

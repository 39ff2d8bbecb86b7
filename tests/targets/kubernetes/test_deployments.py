import json
import re

import pytest

from tests.harness import PROGRAMS, SHARED, until
from tests.web.deploying import IDLE, ONE_GPU, container, deployment, manifest, text

pytestmark = pytest.mark.pool("kubernetes")

OLD_STYLE = f"""
apiVersion: extensions/v1beta1
kind: Deployment
metadata: {{name: old}}
spec:
  template:
    metadata:
      labels: {{run: old}}
    spec:
      containers:
      - name: cuda
        image: nvidia/cuda:8.0-runtime
        command: [sh, -c, "nvidia-smi -L; {IDLE}"]
        resources:
          limits: {{nvidia.com/gpu: 1}}
---
apiVersion: v1
kind: Secret
metadata: {{name: key}}
stringData: {{token: hunter2}}
"""


def deploy(user, *flags, code=0):
    image = user.bed.env["TEST_IMAGE"]
    return user.gpulane("deploy", "--name", "web", "--image", image, *flags, code=code)


def test_a_service_from_flags_through_its_whole_life(user, space):
    serve = f'echo "serving $TEXT"; httpd -p 8000 -h /etc; {IDLE}'
    flags = ["--port", "8000", "--env", "TEXT=$(HOME) $$", "--command", serve]
    done = deploy(user, *flags, "--check-gpu")
    assert "1 of 1 available" in done.stderr and "sees NVIDIA A100" in done.stderr
    assert user.gpulane("deployments", "logs", "web").stdout == "serving $(HOME) $$\n"

    user.gpulane("deployments", "scale", "web", "2")
    heading, row = (line.split()[:5] for line in user.gpulane("deployments").stdout.splitlines())
    assert heading == ["NAME", "DESIRED", "CURRENT", "READY", "AVAILABLE"]
    assert row == ["web", "2", "2", "2", "2"]
    assert len({each["gpus"][0]["uuid"] for each in user.json("deployments", "gpus", "web")}) == 2

    # Both GPUs are taken now, which stalls a default rolling update.
    done = deploy(user, *flags, "--replicas", "2", "--env", "TEXT=anew", "--timeout", "2m")
    assert re.search(r"replaced the Deployment web:.*\n\+ +value: anew", done.stderr, re.S)
    assert user.gpulane("deployments", "logs", "web").stdout == "serving anew\n"

    service = user.json("deployments", "expose", "web", "--port", "80", "--type", "NodePort")
    details = user.json("deployments", "details", "web")
    assert details["services"] == [service] and service["ports"][0].startswith("80:")
    addresses = {pod["address"] for pod in details["pods"] if pod["state"] == "Running"}

    def endpoints():
        found = [(e, s["ports"]) for s in space.get("endpointslices") for e in s["endpoints"] or ()]
        return {(endpoint["addresses"][0], ports[0]["port"]) for endpoint, ports in found}

    until(lambda: endpoints() == {(address, 8000) for address in addresses}, "the endpoints")
    user.gpulane("deployments", "delete", "web")
    assert space.names("pods,deployments") == []
    until(lambda: not space.names(), "the Service to go")


def test_a_manifest_for_a_removed_api_version_is_upgraded_with_a_notice(user, space):
    preview = user.gpulane("deploy", "-", "--dry-run", input=OLD_STYLE)
    assert "apps/v1" in preview.stdout and "hunter2" not in preview.stdout
    assert space.names() == []

    user.write("old.yaml", OLD_STYLE)
    done = user.gpulane("deploy", "old.yaml", "--check-gpu", "--json")
    assert "old.yaml:2" in done.stderr and "extensions/v1beta1" in done.stderr
    assert "selector" in done.stderr
    result = json.loads(done.stdout)
    assert result["manifest"] == preview.stdout and result["deployments"][0]["available"] == 1
    uuid = result["gpus"][0]["gpus"][0]["uuid"]
    until(lambda: uuid in user.gpulane("deployments", "logs", "old").stdout, "the card's UUID")


@pytest.mark.skipif(not SHARED.exists(), reason="needs the shared inputs")
def test_the_classic_demo_deploys_as_it_is(user, space):
    user.write("demo.yaml", (SHARED / "inputs/classic/gpu-demo.yaml").read_bytes())
    assert user.gpulane("deploy", "demo.yaml", "--check-gpu").stdout == "gpu-demo\n"


def test_what_is_refused_leaves_nothing(user, space):
    for count in ("0", "-1", "0.5", "two"):
        assert "--gpus" in deploy(user, f"--gpus={count}", code=2).stderr
    assert "3 GPUs" in deploy(user, "--gpus", "3", code=2).stderr
    assert "ppc64le" in deploy(user, "--image", "nvidia/cuda-ppc64le", code=2).stderr
    user.write("typo.yaml", OLD_STYLE.replace("stringData", "stringdata"))
    refusal = user.gpulane("deploy", "typo.yaml", code=2).stderr
    assert "typo.yaml:17" in refusal and "stringdata" in refusal
    greedy = container("main", resources={"limits": {"memory": "2 gigs"}})
    refusal = user.gpulane("deploy", "-", input=text(deployment("web", greedy)), code=2).stderr
    assert "refused" in refusal and "quantities must match" in refusal
    assert "no deployment" in user.gpulane("deployments", "details", "../pods", code=2).stderr
    limited = {"KUBECONFIG": user.bed.env["TEST_LIMITED_KUBECONFIG"]}
    refusal = user.gpulane("deployments", env=limited, code=2).stderr
    assert f"doesn't let student list deployments in the namespace {space.name}" in refusal
    assert space.names() == []


def test_waiting_ends_on_a_bad_image_and_a_better_one_mends_it(user, space):
    assert "can't be pulled" in deploy(user, "--image", "No/Such:1", code=1).stderr
    assert "No/Such:1" in user.json("deployments", "details", "web")["deployment"]["reason"]
    deploy(user, "--command", IDLE)


def test_a_failing_init_container_is_named_with_its_log(user, space):
    failing = container("get", "echo no such model; exit 4")
    source = text(deployment("web", container("main", resources=ONE_GPU), initContainers=[failing]))
    user.gpulane("deploy", "-", "--no-wait", input=source)
    until(lambda: "--container get" in user.gpulane("deployments", "details", "web").stdout)
    told = user.gpulane("deploy", "-", "--timeout", "1s", input=source, code=1).stderr
    assert "init container get" in told and "exit code 4" in told and "no such model" in told
    assert user.gpulane("deployments", "logs", "web").stdout == "no such model\n"
    assert "exit code 4" in user.gpulane("deployments", "gpus", "web", code=1).stderr


def test_only_what_was_applied_is_listed_and_deleted(user, space):
    pod = manifest("Pod", "holder", spec={"containers": [container("main", resources=ONE_GPU)]})
    user.gpulane("deploy", "-", input=text(pod, manifest("Namespace", space.name)))
    space.kubectl("create", "configmap", "theirs")
    user.until_state(user.submit("--", "sleep", "600"), "running")
    listed = user.json("deployments", "objects")
    ours = {(o["kind"], o["gpus"]) for o in listed if space.name in (o["namespace"], o["name"])}
    assert ours == {("Pod", 1), ("Namespace", 0)}
    for name in {*space.names("pods,jobs,configmaps"), f"namespace/{space.name}"} - {"pod/holder"}:
        refusal = user.gpulane("deployments", "delete", name, code=2).stderr
        assert re.search("belongs to a job|didn't apply|gpulane keeps", refusal), refusal
    user.gpulane("deployments", "delete", "pod/holder")
    assert "pod/holder" not in space.names("pods")


def test_what_runs_in_another_namespace_is_listed_with_what_is_wrong(user, space, plain):
    def job(name, script):
        pod = {"containers": [container("main", script)], "restartPolicy": "Never"}
        spec = {"backoffLimit": 0, "template": {"spec": pod}}
        return manifest("Job", name, plain.name, "batch/v1", spec=spec)

    def controller(kind, name, *containers, **pod):
        return deployment(name, *containers, namespace=plain.name, **pod) | {"kind": kind}

    hook = {"postStart": {"exec": {"command": ["false"]}}}
    claim = {"name": "data", "persistentVolumeClaim": {"claimName": "weights"}}
    own_account = {"containers": [container("main", "exit 139")], "serviceAccountName": "own"}
    source = text(
        job("done", "true"),
        job("fails", "exit 6"),
        controller("StatefulSet", "refused", container("main"), serviceAccountName="absent"),
        controller("DaemonSet", "hooked", container("main", lifecycle=hook)),
        controller("Deployment", "lacking", container("main"), volumes=[claim]),
        manifest("ServiceAccount", "own", plain.name),
        manifest("Pod", "crashes", plain.name, spec=own_account),
    )
    user.gpulane("deploy", "-", "--no-wait", input=source)
    wanted = {
        "done": "Complete None",
        "fails": "exit code 6",
        "refused": "Create the ServiceAccount absent",
        "hooked": "postStart hook fails",
        "lacking": "Create the PersistentVolumeClaim weights",
        "crashes": "segmentation fault",
    }

    def is_all_told():
        listed = [o for o in user.json("deployments", "objects", "-A") if o["name"] in wanted]
        told = {o["name"]: f"{o['state']} {o['reason']} {o['fix']}" for o in listed}
        return all(words in told[name] for name, words in wanted.items())

    until(is_all_told, "each cause")
    refusal = user.gpulane("deploy", "-", input=text(job("done", "false")), code=2).stderr
    assert "spec.template: field is immutable" in refusal and len(refusal) < 400
    plain.kubectl("delete", "statefulsets,daemonsets", "--all", "--wait=false")


def test_a_cron_job_s_pods_go_with_it_and_a_claim_in_use_is_said_to_stay(user, space):
    wish = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}
    pod = {"containers": [container("main", resources=ONE_GPU)], "restartPolicy": "Never"}
    pod["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    spec = {"schedule": "@yearly", "jobTemplate": {"spec": {"template": {"spec": pod}}}}
    cron = manifest("CronJob", "yearly", version="batch/v1", spec=spec)
    user.gpulane(
        "deploy", "-", input=text(manifest("PersistentVolumeClaim", "data", spec=wish), cron)
    )
    space.kubectl("create", "job", "now", "--from=cronjob/yearly")
    until(lambda: " Running " in user.gpulane("deployments", "details", "cronjob/yearly").stdout)
    assert user.json("deployments", "details", "cronjob/yearly")["object"]["gpus"] == 1
    assert "in use" in user.gpulane("deployments", "delete", "persistentvolumeclaim/data").stderr
    user.gpulane("deployments", "delete", "cronjob/yearly")
    assert space.names("pods,jobs") == []


def test_an_update_that_waits_for_its_own_old_gpus_says_so(user, space):
    both = container("main", resources={"limits": {"nvidia.com/gpu": 2}})
    space.kubectl("apply", "-f-", input=text(deployment("theirs", both)))
    space.kubectl("rollout", "status", "deployment/theirs")
    space.kubectl("set", "env", "deployment/theirs", "MODE=new")
    details = ["deployments", "details", "theirs"]
    until(lambda: "Set maxUnavailable to 1" in user.gpulane(*details).stdout, "the advice")


def test_an_edit_leaves_an_autoscaler_s_replicas_and_a_later_deploy_undoes_it(user, space):
    flags = ["--replicas", "0", "--no-wait"]
    deploy(user, *flags)
    space.kubectl("autoscale", "deployment/web", "--max=2")
    script = """if True:
        import gpulane
        deployments = gpulane.Client().deployments()
        deployments.update("web", command="serve", env={"A": "1"}, port=80)
        now = deployments.editable("web")
        assert now.autoscaler == "web" and "replicas" not in now.text and now.settings.port == 80
        edited = deployments.edit("web", now.text.replace("serve", "other"), since=now.version)
        assert edited.deployments[0].desired == 0 and "other" in edited.replaced[0].diff
    """
    python = user.popen([f"{PROGRAMS}/python", "-c", script])
    assert not python.communicate()[1]
    deploy(user, *flags)
    [main] = space.get("deployments")[0]["spec"]["template"]["spec"]["containers"]
    assert not {"command", "env", "ports", "readinessProbe"} & main.keys()

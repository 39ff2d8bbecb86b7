"""init, plan, apply and revert on a real cluster, reshaped into sites that already work.

Further nodes are Node objects with no kubelet. No real device plugin's image runs.
"""

import json
import sys
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from tempfile import mkdtemp

import pytest

import testbed
from tests.harness import PATIENCE_S, User, until
from tests.release import released

pytestmark = [pytest.mark.testbed, pytest.mark.xdist_group("kubernetes-sites")]
GPU, OURS = "nvidia.com/gpu", "gpulane-nvidia-device-plugin"
PRESENT, TAINT = f"{GPU}.present", f"{GPU}=present:NoSchedule"
HEAD = "scheduler: kubernetes\n"
PLAIN = HEAD + 'nodes: {a: {hosts: gpu1, gpus: "A100:2"}}\n'
INSTALLER = Path(__file__).with_name("kubernetes_install.py")
IDLE = ["sh", "-c", "trap exit TERM; sleep 999 & wait"]


class Admin(User):
    """An admin, whose additions to the cluster are taken away after the test."""

    def __init__(self, bed):
        super().__init__(Path(mkdtemp(dir=bed.workdir)), bed)
        self.kubectl, self.undo = bed.pool.kubectl, ExitStack()

    def create(self, *objects):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.kubectl("create", "--validate=false", "-f-", input=text)
        words = "delete", "--ignore-not-found", "--force", "-f-"
        self.undo.callback(self.kubectl, *words, input=text)

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "-ojson"))

    def marks(self, name):
        """A node's labels, and its taints but for Kubernetes' own."""
        node = self.get("node", name)
        taints = (t for t in node["spec"].get("taints", ()) if "node.kubernetes" not in t["key"])
        labels = {k: v for k, v in node["metadata"]["labels"].items() if "beta." not in k}
        return labels, {f"{t['key']}:{t['effect']}" for t in taints}

    def until_served(self, *nodes, daemon=OURS):
        """Wait until Kubernetes wants a DaemonSet's Pods on just these nodes, and has made them."""

        def settled():
            found = self.get("ds,pods", "-n", "kube-system")["items"]
            (own,) = [each for each in found if each["metadata"]["name"] == daemon]
            pods = [
                pod["spec"]["affinity"]["nodeAffinity"]
                for pod in found
                if pod["metadata"].get("generateName") == f"{daemon}-"
                and "deletionTimestamp" not in pod["metadata"]
            ]
            status = own["status"]
            is_seen = status.get("observedGeneration") == own["metadata"]["generation"]
            served = {
                name for name in ("gpu1", "n1", "n2", "n3") if f'"{name}"' in json.dumps(pods)
            }
            return is_seen and status["desiredNumberScheduled"] == len(pods) and served == {*nodes}

        until(settled, f"the Pods of {daemon} to be on {nodes}")

    def draft(self, name="k.yaml", on="kubernetes"):
        (self.folder / name).unlink(missing_ok=True)
        self.gpulane("cluster", "init", name, "--on", on)
        assert "Nothing to change" in self.gpulane("cluster", "plan", name, "--exit-code").stdout
        return self.read(name)

    def plan(self, text, *words):
        self.write("k.yaml", text)
        return self.json("cluster", "plan", "k.yaml", *words)

    def apply(self, text, *words):
        self.write("k.yaml", text)
        return self.json("cluster", "apply", "k.yaml", "--yes", *words)

    def revert(self, *words):
        return self.json("cluster", "revert", "k.yaml", "--yes", *words)

    def install(self, command, **env):
        self.write("install.py", INSTALLER.read_text())
        argv = [sys.executable, "install.py", "cluster", "apply", "k.yaml", "--yes"]
        return self.popen(argv, env={"INSTALL": command, **env})


@pytest.fixture(scope="module")
def pool():
    with testbed.start("kubernetes") as bed:
        yield bed


@pytest.fixture
def admin(pool):
    with Admin(pool) as someone, someone.undo:
        yield someone


@pytest.fixture
def blank(admin):
    """The cluster with no GPUs on offer. Tests use other nodes than gpu1."""
    with admin.bed.pool.site("scale-from-zero"):
        yield admin


def node(name, labels=None, taints=(), offers=None, ready=None):
    pairs = (text.rpartition(":") for text in taints)
    taints = [
        dict(zip(("key", "value"), k.split("="), strict=False), effect=e) for k, _, e in pairs
    ]
    status = {"capacity": offers or {}, "allocatable": offers or {}}
    if ready is not None:
        status["conditions"] = [{"type": "Ready", "status": str(ready)}]
    metadata = {"name": name, "labels": {"kubernetes.io/arch": "amd64", **(labels or {})}}
    head = {"apiVersion": "v1", "kind": "Node", "metadata": metadata}
    return head | {"spec": {"taints": taints}, "status": status}


def workload(kind, name, image="busybox:stable", namespace="default", **pod):
    pod = {"containers": [{"name": "c", "image": image, "command": IDLE}], **pod}
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    version, spec = "apps/v1", {"selector": {"matchLabels": {"app": name}}, "template": template}
    if kind == "Pod":
        version, spec = "v1", pod
    elif kind in ("Job", "CronJob"):
        pod["restartPolicy"] = "Never"
        version, spec = "batch/v1", {"template": template, "suspend": True}
        if kind == "CronJob":
            spec = {"schedule": "0 0 30 2 *", "jobTemplate": {"spec": spec}}
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def plugin(name, **selector):
    return workload(
        "DaemonSet", name, "nvcr.io/nvidia/k8s-device-plugin:1", "kube-system", **selector
    )


def names(plan):
    return [step["name"].rpartition("/")[2] for step in plan["steps"]]


def grave(plan):
    """The consequences that need consent, as text by kind."""
    found = {}
    for one in plan["consequences"]:
        if one["needs_consent"]:
            found[one["kind"]] = found.get(one["kind"], "") + one["text"]
    return found


@pytest.mark.parametrize("site", ["cloud-labels", "renamed-resource", "device-claims"])
def test_a_site_profile_is_adopted_as_it_is(admin, site):
    with admin.bed.pool.site(site):
        assert 'device_plugin: "site"' in admin.draft()
        assert admin.plan(PLAIN)["steps"] == []


def test_a_mixed_fleet_is_adopted_and_each_edit_changes_only_itself(admin):
    operated = {f"{GPU}.deploy.device-plugin": "true", f"{GPU}.deploy.driver": "true"}
    shared = {f"{GPU}.product": "Tesla-T4-SHARED", f"{GPU}.count": "2", **operated}
    sliced = {"nvidia.com/mig-3g.20gb.product": "A100-SXM4-40GB-MIG-3g.20gb", **operated}
    lab = ["dedicated=lab:NoSchedule", TAINT]
    admin.create(
        plugin(
            "nvidia-device-plugin-daemonset", nodeSelector={f"{GPU}.deploy.device-plugin": "true"}
        ),
        workload(
            "DaemonSet", "amdgpu-device-plugin", "rocm/k8s-device-plugin", nodeSelector={"a": "b"}
        ),
        node("n1", shared, lab, {f"{GPU}.shared": "8"}),
        node("n2", sliced, (), {"nvidia.com/mig-3g.20gb": "4"}),
        node("n3", {f"{GPU}.product": "Tesla-T4"}),
        node("n4", {"kubernetes.io/arch": "arm64"}, (), {GPU: "1"}, ready=False),
        node("n5", {}, (), {GPU: "1"}),
        node("cpu1"),
    )
    admin.kubectl("cordon", "n5")
    text = admin.draft()
    for line in (
        'device_plugin: "kube-system/nvidia-device-plugin-daemonset"',
        f'taint: ["dedicated=lab:NoSchedule", "{TAINT}"]',
        'gpus: "T4:2"',
        'arch: "aarch64"',
        "n1: not proved: your jobs don't tolerate its taint dedicated",
        "n3: left out",
        "n4: not proved: its node is not ready",
        "n5: not proved: it is cordoned",
    ):
        assert line in text
    spec = json.dumps({"spec": {"tolerations": [{"key": "dedicated", "operator": "Exists"}]}})
    words = "--scheduler", "kubernetes", "--context", "testbed", "--no-trial"
    admin.gpulane("targets", "add", "lab", *words, "--default", f"native.kubernetes={spec}")
    own = admin.gpulane("cluster", "init", "--on", "lab").stdout
    assert 'context: "testbed"' in own and "n1: not proved" not in own
    plain = admin.plan(HEAD + 'nodes: {a: {hosts: "n[1-4]", gpus: "T4:2"}}')
    assert [host["host"] for host in plain["skipped"]] == ["n4"] and plain["steps"] == []

    opened = admin.plan(text.replace('"dedicated=lab:NoSchedule", ', ""))
    assert [step["difference"] for step in opened["steps"]] == [
        ["- taint dedicated=lab:NoSchedule"]
    ]
    assert list(grave(opened)) == ["access"]
    assert admin.plan(text + "kubernetes: {device_plugin: true, taint: false}")["steps"] == []
    fewer = "hosts: n1, gpus: 'T4:1', taint: 'a:NoSchedule'"
    said = str(
        admin.plan(f"{HEAD}nodes: {{a: {{{fewer}}}}}\nkubernetes: {{taint: true}}")["warnings"]
    )
    assert "unlike the file" in said and "comes before kubernetes.taint" in said

    for edit, words in {
        "hosts: n1, gpus: 0": "the site's own plugin",
        "hosts: n1, gpus: 'T4:2', device_plugin: a/b": "no DaemonSet a/b",
        "hosts: n1, gpus: 'T4:2', provision: script, os: rocky9": "the GPU Operator installs",
    }.items():
        admin.write("k.yaml", f"{HEAD}nodes: {{a: {{{edit}}}}}\n")
        admin.write("install.py", INSTALLER.read_text())
        refusal = admin.popen([sys.executable, "install.py", "cluster", "plan", "k.yaml"])
        assert words in refusal.communicate(timeout=PATIENCE_S)[1] and refusal.returncode == 2


def test_a_new_node_gets_its_twins_plugin_and_taint_and_never_two_plugins(admin):
    theirs = "nvidia-device-plugin"
    admin.create(
        plugin(theirs, nodeSelector={"accel": "nvidia"}, tolerations=[{"operator": "Exists"}]),
        node("n1", {"accel": "nvidia", PRESENT: "true"}, ["lab=x:NoSchedule"], {GPU: "2"}),
        node("n2"),
        node("n3"),
    )
    start = [admin.marks(name) for name in ("gpu1", "n1", "n2", "n3")]
    twins = HEAD + 'nodes:\n  a: {hosts: "n[1-2]", gpus: "T4:2"}\n'
    assert names(admin.apply(twins)) == ["node n2", "node n2 label accel"]
    assert admin.marks("n2")[1] == {"lab:NoSchedule"}

    both = twins + '  b: {hosts: n3, gpus: "T4:2", device_plugin: true, taint: "b:NoSchedule"}\n'
    assert names(admin.apply(both)) == ["node n3", OURS]
    admin.until_served("n3")
    admin.until_served("n1", "n2", daemon=theirs)
    assert admin.plan(both)["steps"] == []
    assert len(admin.json("cluster", "history", "k.yaml")["applies"]) == 2

    assert names(admin.revert("--last")) == [OURS, "node n3"]
    assert admin.marks("n2") != start[2]
    admin.revert("--hosts", "n2")
    assert [admin.marks(name) for name in ("gpu1", "n1", "n2", "n3")] == start
    assert "gpulane" not in admin.kubectl("get", "cm,ds", "-n", "kube-system", "-oname")


def test_allowed_images_name_the_workloads_that_they_lock_out(admin):
    kinds = ["Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job", "CronJob", "Pod"]
    away = {"nodeSelector": {"no": "where"}}
    starter = [{"name": "i", "image": "quay.io/setup"}]
    admin.create(
        *(workload(kind, kind.lower(), namespace="team", **away) for kind in kinds),
        workload("Deployment", "started", "nvidia/cuda", initContainers=starter, **away),
        workload("Deployment", "fine", "nvidia/cuda", **away),
        workload("Deployment", "exempt", namespace="kube-system", **away),
    )
    admin.create(node("n1"))
    owner = {"apiVersion": "v1", "kind": "Node", "name": "n1", "controller": True}
    mirror = workload("Pod", "static", nodeName="n1")
    mirror["metadata"]["annotations"] = {"kubernetes.io/config.mirror": "1"}
    mirror["metadata"]["ownerReferences"] = [
        owner | {"uid": admin.get("node", "n1")["metadata"]["uid"]}
    ]
    admin.create(mirror)
    draft = admin.draft()
    admin.write("k.yaml", text := draft + 'images: ["docker.io/nvidia/*"]\n')
    assert "--allow lockout" in admin.gpulane("cluster", "apply", "k.yaml", "--yes", code=2).stderr
    assert admin.plan(text, "--hosts", "gpu1")["steps"] == []
    lockout, rule = admin.apply(text, "--allow", "lockout")["consequences"]
    admin.undo.callback(admin.bed.pool.await_any_image)
    admin.undo.callback(admin.revert)
    assert rule["text"] == "Only these images may start outside kube-system: docker.io/nvidia/*."
    assert lockout["affected"] == 9 and "static Pod default/static" in lockout["text"]
    assert "Deployment default/started (quay.io/setup)" in lockout["text"]
    assert all(f"{kind} team/{kind.lower()} (busybox:stable)" in lockout["text"] for kind in kinds)

    assert "keep_images: true" in admin.draft()
    narrower = admin.plan(draft + "images: [nvidia/cuda]")
    assert grave(narrower) == {} and "docker.io/nvidia/*" in narrower["consequences"][0]["text"]
    assert "quay.io/*" in grave(admin.plan(draft + "images: [nvidia/*, quay.io/*]"))["access"]
    assert "team" in grave(admin.plan(text + "kubernetes: {exempt_namespaces: [team]}"))["access"]
    admin.write("other.yaml", PLAIN)
    admin.gpulane("cluster", "plan", "other.yaml", "--exit-code")
    strict = text + "kubernetes: {exempt_namespaces: []}"
    assert "kube-system/exempt" in grave(admin.apply(strict, "--allow", "lockout"))["lockout"]
    assert admin.plan(strict)["steps"] == []
    assert "any image" in grave(admin.apply(draft, "--allow", "access"))["access"]
    assert "gpulane" not in admin.kubectl("get", "validatingadmissionpolicy", "-oname")


def test_a_new_taint_names_the_workloads_that_do_not_tolerate_it(admin):
    admin.create(
        workload("Deployment", "web"),
        workload("Deployment", "tolerant", tolerations=[{"key": GPU, "operator": "Exists"}]),
        workload("CronJob", "nightly"),
        workload("Pod", "elsewhere", nodeSelector={"no": "where"}),
    )
    text = grave(admin.plan(admin.draft() + "kubernetes: {taint: true}"))["lockout"]
    assert text.endswith(": CronJob default/nightly, Deployment default/web.")


def test_a_cluster_of_our_own_is_tried_edited_and_taken_back(blank):
    admin = blank
    admin.create(node("n1"), node("n2"), node("n3"))
    start = [admin.marks(name) for name in ("n1", "n2")]
    text = HEAD + 'nodes:\n  a: {hosts: n1, gpus: "T4:2"}\n  b: {hosts: n2, gpus: "T4:2"}\n'
    assert names(admin.apply(text, "--hosts", "n1")) == ["node n1", OURS]
    assert names(admin.apply(text)) == ["node n2"]
    admin.until_served("n1", "n2")
    assert admin.marks("n2")[1] == {f"{GPU}:NoSchedule"}

    other = text.replace('n2, gpus: "T4', 'n2, gpus: "L4')
    assert [one["needs_consent"] for one in admin.plan(other)["consequences"]] == [False]
    admin.create(workload("CronJob", "picky", nodeSelector={f"{GPU}.product": "T4"}))
    assert "CronJob default/picky" in grave(admin.plan(other))["names"]
    assert list(grave(admin.plan(text + "kubernetes: {taint: false}"))) == ["access"]
    assert admin.plan(text + "kubernetes: {device_plugin: false}")["steps"][0]["action"] == "remove"
    none = admin.plan(text.replace('n2, gpus: "T4:2"', "n2, gpus: 0"))
    assert (
        names(none) == ["node n2"] and f"- label {PRESENT}=true" in none["steps"][0]["difference"]
    )

    admin.apply(text + "kubernetes: {plugin_image: 'example.org/plugin:1'}")
    assert "+" in "".join(d for d in admin.plan(text)["steps"][0]["difference"] if "nvcr.io" in d)
    admin.revert("--last")
    admin.apply(text.replace("hosts: n2,", "hosts: n2, device_plugin: false,"))
    admin.until_served("n1")
    assert names(admin.revert("--hosts", "n2")) == ["node n2"]
    admin.until_served("n1")
    admin.revert()
    assert [admin.marks(name) for name in ("n1", "n2")] == start
    assert "gpulane" not in admin.kubectl("get", "cm,ds", "-n", "kube-system", "-oname")


def test_what_the_first_release_set_up_stays_and_reverts(admin):
    admin.create(node("n1", taints=["lab=x:NoSchedule"]))
    start, text = admin.marks("n1"), HEAD + 'nodes: {a: {hosts: n1, gpus: "T4:2"}}\n'
    admin.write("k.yaml", text := text + "images: ['*']\nkubernetes: {taint: true}\n")
    released(admin)("cluster", "apply", "k.yaml", "--yes")
    assert admin.plan(text)["steps"] == []

    # As that release left a node when it was killed during its wait.
    journal = admin.get("cm", "gpulane-journal", "-n", "kube-system")
    content = json.loads(journal["data"]["journal.json"]) | {"drained": {"n1": ["node"]}}
    patch = json.dumps({"data": {"journal.json": json.dumps(content)}})
    words = "--type=merge", "--field-manager=gpulane", "-n", "kube-system", "-p", patch
    admin.kubectl("patch", "cm", "gpulane-journal", *words)
    admin.kubectl("cordon", "n1")
    process = admin.install("")
    assert "n1: resume" in "".join(process.communicate(timeout=PATIENCE_S))
    assert "unschedulable" not in admin.get("node", "n1")["spec"]
    admin.revert()
    assert admin.marks("n1") == start


def test_a_drain_spares_daemons_and_an_admins_cordon_and_waits_for_the_gpus(admin):
    pool = admin.bed.pool
    admin.create(workload("DaemonSet", "agent", namespace="kube-system"), workload("Pod", "job"))
    admin.kubectl("wait", "--for=condition=Ready", "pod/job", f"--timeout={PATIENCE_S}s")
    admin.until_served("gpu1", daemon="agent")
    agent = admin.kubectl("get", "pods", "-n", "kube-system", "-lapp=agent", "-oname")
    first = admin.get("-n", "kube-system", agent.strip())
    admin.write("k.yaml", PLAIN)
    admin.undo.callback(pool.offer_gpus, GPU)
    admin.undo.callback(admin.kubectl, "uncordon", "gpu1")

    shown = r"-o=jsonpath={.spec.unschedulable}:{.spec.taints[*].key}{'\n'}"
    watch = admin.popen(["kubectl", "get", "node", "gpu1", "--watch", shown])
    assert watch.stdout.readline() == ":\n"
    process = admin.install("touch installed", OFFER_S="0.5")
    until(lambda: admin.marks("gpu1")[1] == {"gpulane/drain:NoSchedule"}, "the drain")
    assert "drained" in admin.json("gpus")["hosts"][0]["gpus"][0]["holder"]
    assert admin.kubectl("get", "pods", "-n", "kube-system", "-lapp=agent", "-oname") == agent
    pool.offer_gpus("")
    admin.kubectl("delete", "-n", "kube-system", agent.strip(), "--force")
    assert not (admin.folder / "installed").exists()
    admin.kubectl("delete", "pod", "job", "--force")
    said = "".join(process.communicate(timeout=PATIENCE_S))
    assert process.returncode == 1 and "offers 0 GPUs, not 2" in said
    assert "default/job" in said and "kube-system/agent" not in said
    agent = admin.kubectl("get", "pods", "-n", "kube-system", "-lapp=agent", "-oname")
    second = admin.get("-n", "kube-system", agent.strip())
    assert second["spec"]["tolerations"] == first["spec"]["tolerations"]
    assert second["metadata"]["labels"].items() <= first["metadata"]["labels"].items()
    # All along the node was closed, and a cordon would have been the admin's alone.
    watch.terminate()
    states = [state for state, _ in groupby(watch.communicate()[0].split())]
    assert states in ([":gpulane/drain"], [":", ":gpulane/drain"])
    assert admin.marks("gpu1")[1] and "unschedulable" not in admin.get("node", "gpu1")["spec"]

    pool.offer_gpus(GPU)
    process = admin.install("kubectl cordon gpu1")
    assert "stays out of service: it is cordoned" in "".join(
        process.communicate(timeout=PATIENCE_S)
    )
    assert not admin.marks("gpu1")[1] and admin.get("node", "gpu1")["spec"]["unschedulable"]
    status = "--for=jsonpath={.status.updatedNumberScheduled}=1"
    admin.kubectl("wait", "-n", "kube-system", status, "daemonset/agent")
    assert admin.kubectl("get", "pods", "-n", "kube-system", "-lapp=agent", "-oname") == agent


def test_the_journal_of_a_large_fleet_fits_its_config_map(admin):
    script = """
from gpulane.cluster.changes import Change
from gpulane.cluster.journal import ApplyRecord, Journal, note
from gpulane.schedulers.kubernetes.connection import Address, ApiServer
from gpulane.schedulers.kubernetes.setup.stored import JournalMap, NodeMarks

server = ApiServer(Address())
store = JournalMap(server, "/api/v1/namespaces/default/configmaps/large")
journal = Journal(store)
for n in range(11):
    apply = journal.record_of(ApplyRecord(started=str(n), user="u", file="f", digest=""))
    for number in range(500):
        marks = NodeMarks(server, f"node ip-10-{number * 7919 % 251}-{number}.ec2.internal")
        text = "label nvidia.com/gpu.product=A100\\n" * 6 + "taint a={}:NoSchedule\\n"
        for entries in (apply.entries, journal.content.entries):
            note(entries, Change(marks, text.format(n), text.format(n + 1)))
        apply.steps.append(f"write {marks.name}")
    if n in (0, 10):
        journal.save()
assert Journal(store).content == journal.content
print(len(store.read()), len(str(server.find(store.name))))
store.write("{}")
assert store.read() == "{}"
store.write(None)
"""
    done = admin.bed.run([sys.executable, "-c", script])
    assert not done.returncode, done.stderr
    plain, stored = map(int, done.stdout.split())
    assert stored < 2**18 and plain > 2**22

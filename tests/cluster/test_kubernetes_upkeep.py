"""Drains, the health check, shares and slices on a real cluster with one real node."""

import json
from contextlib import ExitStack

import pytest

from testbed import driver, hosts
from testbed.pools.kubernetes.config import CARDS
from tests.harness import until

pytestmark = pytest.mark.pool("kubernetes", bare=True)
FIRST, LAST = driver.uuids("gpu1", 2)
GPU = "nvidia.com/gpu"
PLUGIN = "gpulane-nvidia-device-plugin"
REASON = """it's "odd"; $(x) $$ # \\ é ✓ """ + "x" * 400
METRICS = "/var/lib/node-metrics/gpulane.prom"
HEALTH = f"health: {{period: 1s, max_drained: 1, prometheus: {METRICS}}}\n"
WAIT = "trap 'exit 0' USR1; echo $$ $NVIDIA_VISIBLE_DEVICES; sleep 999 & wait"


class Site:
    """The pool as its admin sees it. Nodes can't be logged in to, unless a test allows it."""

    def __init__(self, user):
        self.user, self.bed, self.kubectl = user, user.bed, user.bed.pool.kubectl
        self.no_ssh = user.write("bin/ssh", "#!/bin/sh\nexit 255\n", 0o755)
        user.env["PATH"] = f"{self.no_ssh.parent}:{user.env['PATH']}"
        self.undo = ExitStack()

    def write(self, group="", top=""):
        nodes = f"nodes: {{a: {{hosts: gpu1, gpus: 'A100-40GB:2', {group}}}}}\n"
        self.user.write("k.yaml", f"scheduler: kubernetes\naccess: {{user: root}}\n{nodes}{top}")

    def cluster(self, verb, *words, code=0):
        yes = ["--yes"] if verb != "plan" else []
        done = self.user.gpulane("cluster", verb, "k.yaml", *yes, *words, code=code)
        return done.stdout + done.stderr

    def node(self, verb, *words, code=0):
        done = self.user.gpulane("node", verb, "k.yaml", "gpu1", *words, code=code)
        return done.stdout + done.stderr

    def listed(self):
        return self.user.json("node", "list", "k.yaml")[0]

    def live(self):
        return json.loads(self.kubectl("get", "node", "gpu1", "-ojson"))

    def taints(self):
        return {t["key"] for t in self.live()["spec"].get("taints", ()) if "gpulane" in t["key"]}

    def offers(self):
        counts = self.live()["status"]["allocatable"].items()
        return {name: int(n) for name, n in counts if "nvidia" in name and n != "0"}

    def everything(self):
        node = self.live()
        kinds = "cm,ds,sa,clusterrole,clusterrolebinding,validatingadmissionpolicy"
        objects = self.kubectl("get", kinds, "-n", "kube-system", "-oname")
        own = [name for name in objects.split() if "gpulane" in name]
        return own, node["metadata"]["labels"], node["metadata"]["annotations"], node["spec"]

    def create(self, *objects, undo=None):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.kubectl("create", "--validate=false", "-f-", input=text)
        words = "delete", "--ignore-not-found", "--force", "-f-"
        (undo or self.undo).callback(self.kubectl, *words, input=text)

    def start_pod(self, name):
        """Give a Pod one GPU until `end_pod`, and say which."""
        container = {"name": "c", "image": "busybox:stable", "command": ["sh", "-c", WAIT]}
        spec = {
            "containers": [container | {"resources": {"limits": {GPU: 1}}}],
            "tolerations": [{"key": GPU, "operator": "Exists"}],
            "restartPolicy": "Never",
        }
        self.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
        return until(lambda: self.bed.pool.tries("logs", name), f"{name} to start").split()[1]

    def end_pod(self, name):
        self.bed.pool.tries("exec", name, "--", "kill", "-USR1", "1")
        self.kubectl("wait", "--for=jsonpath={.status.phase}=Succeeded", f"pod/{name}")

    def cards(self, fault=None, on=LAST):
        is_one = fault in ("dead-gpu", "wrong-result", "lost-gpu")
        own = [
            f"{c} fault={fault}" if u == on else c
            for c, u in zip(CARDS, (FIRST, LAST), strict=True)
        ]
        hosts.describe_gpus(self.bed, "gpu1", own if is_one else CARDS, None if is_one else fault)

    def await_checks(self, count):
        """Wait until the check has written its metrics this many times more."""

        def stamp():
            return self.bed.admin(f"stat -c %y {METRICS}", host="gpu1")

        for _ in range(count):
            last = stamp()
            until(lambda last=last: stamp() != last, "the next check")


@pytest.fixture
def site(user):
    site = Site(user)
    start = site.everything()
    with site.undo:
        site.undo.callback(site.cards)
        yield site
    site.cluster("revert")
    assert site.everything() == start
    until(lambda: not site.offers(), "the plugin to leave")


def test_a_broken_card_is_drained_and_returns_after_its_repair(site):
    user, kubectl = site.user, site.kubectl
    site.write(top=HEALTH)
    said = site.cluster("apply")
    assert "gpu1: drain" not in said and "privileged Pods" in said
    site.cluster("plan", "--exit-code")
    held = site.start_pod("job")
    broken = FIRST if held == LAST else LAST
    assert site.listed()["gpus"] == [{"uuid": u, "state": "in_service"} for u in (FIRST, LAST)]

    # The cap is taken by another node, and a card that a Pod holds is never computed on.
    key = "gpulane/health-drain"
    other = {"name": "n1", "labels": {key: "true"}}
    taints = {"taints": [{"key": key, "effect": "NoSchedule"}]}
    site.create({"apiVersion": "v1", "kind": "Node", "metadata": other, "spec": taints})
    site.cards("dead-gpu", broken)
    site.await_checks(2)
    assert not site.taints()
    site.cards("wrong-result", held)
    site.await_checks(2)
    kubectl("taint", "node", "n1", f"{key}-")
    site.await_checks(2)
    assert not site.taints()

    site.cards("dead-gpu", broken)
    site.await_checks(2)
    assert site.taints() == {key}
    [drain] = site.listed()["drains"]
    assert (drain["by"], drain["gpu"]) == ("health", broken) and "CUDA" in drain["reason"]
    assert all(g["drained"] for g in user.json("gpus")["hosts"][0]["gpus"])
    waiting = user.submit("--gpus", "1", "--", "nvidia-smi", "-L")
    until(lambda: drain["reason"] in str(user.status(waiting)), "the job to say why it waits")
    assert "stays drained" in site.node("return", code=1)

    # Its account may not lift an admin's drain, nor do anything else.
    kubectl("cordon", "gpu1")
    assert "one card" in site.node("drain", "--gpu", "0", "--reason", REASON)
    assert site.listed()["reason"] == f"{REASON}; {drain['reason']}; cordoned"
    pod = kubectl(
        "get", "pods", "-nkube-system", "-lapp.kubernetes.io/name=gpulane-health", "-oname"
    )
    bound = "--bound-object-kind=Pod", f"--bound-object-name={pod.strip()[4:]}"
    token = kubectl("create", "token", "gpulane-health", "-nkube-system", *bound).strip()
    for words in (
        ["uncordon", "gpu1"],
        ["taint", "node", "gpu1", "gpulane/node-drain-"],
        ["taint", "node", "gpu1", f"{key}:NoExecute"],
        ["label", "node", "gpu1", "a=b"],
        ["taint", "node", "n1", f"{key}:NoSchedule"],
    ):
        done = site.bed.run(["kubectl", f"--token={token}", *words])
        assert "may only drain its own node" in done.stderr

    # The admin's cordon outlasts our drains.
    site.cards()
    assert "cordoned" in site.node("return", code=1)
    assert not site.taints() and site.offers() == {GPU: 2}
    kubectl("uncordon", "gpu1")
    user.until_state(waiting, "succeeded")
    assert broken in user.gpulane("logs", waiting).stdout

    # With hours between checks, only the end of a Pod can have caused this drain.
    site.write(top=HEALTH.replace("1s", "12h"))
    site.cluster("apply")
    site.cards("wrong-result", held)
    site.end_pod("job")
    until(site.taints, "the check after the job")
    assert site.listed()["drains"][0]["gpu"] == held
    kubectl("taint", "node", "gpu1", f"{key}-")

    # A new Pod of the check finds a driver that is already broken.
    site.cards("driver-mismatch")
    site.cluster("revert", "--last")
    until(site.taints, "the drain for the driver")
    assert "mismatch" in site.listed()["reason"].lower()
    site.write()
    site.cluster("plan", "--exit-code")
    site.cards()
    site.node("return")


def test_shares_and_slices_change_on_a_drained_node(site):
    user = site.user
    site.write()
    site.cluster("apply")
    site.start_pod("job")
    site.write("shares: 3")
    assert "still busy" in site.cluster("apply", "--timeout", "1s", code=1)
    assert site.offers() == {GPU: 2} and not site.taints()

    applying = user.start("cluster", "apply", "k.yaml", "--yes")
    until(site.taints, "the roll-out's drain")
    site.node("drain", "--gpu", LAST[:12], "--reason", "mine")
    site.end_pod("job")
    said = "".join(applying.communicate())
    assert not applying.returncode and "stays out of service: mine" in said
    assert site.offers() == {GPU: 6} and site.taints() == {"gpulane/node-drain"}

    # The plugin starts while a card is missing. The file has slices that aren't there yet.
    site.node("drain", "--gpu", "0", "--reason", "too")
    site.cards("missing-gpu")
    site.kubectl("delete", "pods", "-nkube-system", f"-lapp.kubernetes.io/name={PLUGIN}")
    until(lambda: site.offers() == {GPU: 3}, "the plugin to miss a card")
    assert "stays out of service: mine" in site.node("return", "--gpu", "0", code=1)
    site.cards()
    site.write("shares: 3, mig: 1g.5gb:7")
    site.node("return")
    assert site.offers() == {GPU: 6} and not site.taints()
    site.write("shares: 3")
    site.cluster("plan", "--exit-code")
    assert [g["shares"] for g in user.json("gpus")["hosts"][0]["gpus"]] == [3, 3]
    assert "shared" in user.gpulane("submit", "--gpus", "2", "--", "true", code=2).stderr
    user.gpulane("cluster", "init", "draft.yaml", "--on", "kubernetes")
    assert "shares: 3" in user.read("draft.yaml")
    user.gpulane("cluster", "plan", "draft.yaml", "--exit-code")

    site.no_ssh.unlink()
    site.write("shares: 1, mig: {0: [3g.20gb, 1g.5gb:2]}")
    site.cluster("apply")
    assert site.offers() == {GPU: 1, "nvidia.com/mig-3g.20gb": 1, "nvidia.com/mig-1g.5gb": 2}
    site.cluster("plan", "--exit-code")
    listing = user.gpulane("run", "--gpus", "1g.5gb:1", "--", "nvidia-smi", "-L").stdout
    assert listing.count("MIG 1g.5gb") == 1 and "3g.20gb" not in listing
    site.cluster("revert", "--last")
    assert not site.taints()
    until(lambda: site.offers() == {GPU: 6}, "the plugin's last restart")


def test_pods_on_nodes_meet_the_namespaces_rules_before_anything_changes(site):
    level = "label", "namespace", "team", "pod-security.kubernetes.io/enforce"
    top = "kubernetes: {namespace: team}\n"
    with ExitStack() as undo:
        site.kubectl(*level[:-1], f"{level[-1]}=baseline")
        undo.callback(site.kubectl, *level[:-1], f"{level[-1]}-")
        site.write(top=top + HEALTH)
        until(lambda: site.user.gpulane("cluster", "plan", "k.yaml", code=None).returncode)
        assert "enforce=privileged" in site.cluster("apply", code=2)
    quota = {"metadata": {"name": "q", "namespace": "team"}, "spec": {"hard": {"pods": 0}}}
    site.create({"apiVersion": "v1", "kind": "ResourceQuota", **quota})
    until(lambda: "quota: q" in site.cluster("plan", code=None), "the plan to warn of the quota")
    site.write("shares: 2", f"{top}images: [lab/*]")
    assert "library/python:3[.]12-slim" in site.cluster("plan", "--full")


def their_plugin(name="their-device-plugin", **variables):
    """A DaemonSet in the manner of the GPU Operator's. With no variables it takes no config."""
    env = [{"name": key, "value": value} for key, value in variables.items()]
    container = {"name": "c", "image": "nvcr.io/nvidia/k8s-device-plugin:1", "env": env}
    container["volumeMounts"] = [{"name": "v", "mountPath": "/configs"}]
    volume = {"configMap": {"name": "theirs"}} if variables else {"emptyDir": {}}
    pod = {"containers": [container], "volumes": [{"name": "v", **volume}]}
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name}, "spec": spec}


def test_a_sites_own_plugin_gets_one_more_config_or_the_reason_why_not(site):
    config = "flags: {deviceIDStrategy: index}\nsharing: {timeSlicing: {renameByDefault: true, "
    config += "resources: [{name: nvidia.com/gpu, replicas: 2}]}}"
    head = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "theirs"}}
    site.create(head | {"data": {"any": config}})
    manager = {"CONFIG_FILE_SRCDIR": "/configs", "NODE_LABEL": "nvidia.com/device-plugin.config"}
    site.no_ssh.unlink()
    for daemons, group, words in (
        ([their_plugin()], "shares: 4", "takes no config"),
        ([their_plugin(FALLBACK_STRATEGIES="single", **manager)], "shares: 4", "second config"),
        ([their_plugin(MIG_STRATEGY="single")], "mig: [3g.20gb, 1g.5gb]", "strategy is single"),
        ([their_plugin(), their_plugin("nvidia-mig-manager")], "mig: off", "would undo 'mig'"),
    ):
        with ExitStack() as undo:
            site.create(*daemons, undo=undo)
            site.write(group)
            assert words in site.cluster("plan", code=2)

    site.create(their_plugin(DEFAULT_CONFIG="any", **manager))
    until(lambda: site.offers() == {f"{GPU}.shared": 4}, "the site's time slices")
    for group in ("", "shares: 2"):
        site.write(group)
        site.cluster("plan", "--exit-code")
    job = {"name": "c", "image": "x", "resources": {"limits": {f"{GPU}.shared": 1}}}
    spec = {"suspend": True, "template": {"spec": {"containers": [job], "restartPolicy": "Never"}}}
    site.create({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "j"}, "spec": spec})
    site.write("shares: 1")
    said = site.cluster("apply", code=2)
    assert "--allow names" in said and "Job default/j" in said
    site.cluster("apply", "--allow", "names")
    assert site.offers() == {GPU: 2}
    files = json.loads(site.kubectl("get", "cm", "theirs", "-ojson"))["data"]
    assert files.pop("any") == config and "deviceIDStrategy: index" in files.popitem()[1]
    site.cluster("revert")
    assert site.offers() == {f"{GPU}.shared": 4}
    assert json.loads(site.kubectl("get", "cm", "theirs", "-ojson"))["data"] == {"any": config}

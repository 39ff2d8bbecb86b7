import json
import os
from contextlib import contextmanager

import pytest

from tests.harness import until


class Space:
    """A namespace of the test's own, as the admin sees it."""

    def __init__(self, bed, name):
        self.bed, self.name = bed, name

    def kubectl(self, *words, input=None):
        return self.bed.pool.kubectl(f"--namespace={self.name}", *words, input=input)

    def name_as_target(self, user, *flags):
        place = ["--scheduler", "kubernetes", "--namespace", self.name]
        user.gpulane("targets", "add", "k8s", "--replace", "--no-trial", *place, *flags)

    def create(self, version, kind, name, **fields):
        manifest = {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}
        self.kubectl("create", "--validate=false", "-f-", input=json.dumps(manifest))

    def get(self, kinds, *words):
        return json.loads(self.kubectl("get", kinds, *words, "-o=json"))["items"]

    def wait(self, *words):
        """After an outage, a controller may take a minute to look. kubectl would wait for half."""
        self.kubectl("wait", *words, "--timeout=150s")

    def await_jobs(self, condition):
        """Wait for every Job without letting gpulane look."""
        self.wait(f"--for=condition={condition}", "jobs", "--all")

    def suspend(self, flag):
        for name in self.names("jobs"):
            self.kubectl("patch", name, "-p", json.dumps({"spec": {"suspend": flag}}))
            self.kubectl("wait", name, f"--for=condition=Suspended={flag}", "--timeout=120s")

    def running_pods(self, selector):
        """A Pod's log can be read before the kubelet has told the API server that it runs."""

        def if_all_run():
            live = "--field-selector=status.phase!=Succeeded,status.phase!=Failed"
            pods = self.get("pods", f"-l={selector}", live)
            return all(pod["status"]["phase"] == "Running" for pod in pods) and pods

        return until(if_all_run, "the Pods to be listed as running")

    def in_task(self, script):
        for pod in self.running_pods("job-name"):
            self.kubectl("exec", pod["metadata"]["name"], "-c=main", "--", "sh", "-c", script)

    def kill_task(self, selector="job-name"):
        """Kill the task's whole container, as the kernel does for memory under cgroup v2."""
        [pod] = self.running_pods(selector)
        container = pod["status"]["containerStatuses"][0]["containerID"].partition("://")[2]
        self.bed.admin(f"ctr -n k8s.io tasks kill -s KILL {container}", host="gpu1")

    def in_file_pod(self, script):
        [pod] = self.get("pods", "-l=!job-name")
        return self.kubectl("exec", pod["metadata"]["name"], "--", "sh", "-c", script)

    def cut_off(self, flag):
        """Have the file Pod answer clients but no task, as it does behind a NetworkPolicy."""
        names = "key away" if flag else "away key"
        self.in_file_pod(f"cd /files/jobs/* && mv {names}")

    def evict(self, *words):
        for name in (pod["metadata"]["name"] for pod in self.get("pods", *words)):
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
            path = f"/api/v1/namespaces/{self.name}/pods/{name}/eviction"
            self.kubectl("create", f"--raw={path}", "-f-", input=json.dumps(eviction))

    def until_printed(self, text, times=1):
        """Wait for a task's output without letting gpulane look."""
        logs = ["kubectl", "-n", self.name, "logs", "-l=job-name", "-c=main", "--tail=-1"]
        until(lambda: self.bed.run(logs).stdout.count(text) >= times, f"a Pod to print {text!r}")

    def names(self, kinds="jobs,pods,secrets,pvc,deployments,services"):
        return self.kubectl("get", kinds, "-o=name").split()


@contextmanager
def fresh_space(bed):
    space = Space(bed, f"test-{os.urandom(3).hex()}")
    space.kubectl("create", "namespace", space.name)
    space.wait("--for=create", "serviceaccount/default")
    yield space
    space.kubectl("delete", "deployments,jobs,pods", "--all", "--grace-period=1", "--wait=false")


@pytest.fixture
def space(bed, user):
    """Makes the user's default target a fresh namespace."""
    with fresh_space(bed) as space:
        space.name_as_target(user)
        user.env["GPULANE_TARGET"] = "k8s"
        yield space


@pytest.fixture
def plain(bed):
    """A second namespace, for what is sent with kubectl."""
    with fresh_space(bed) as space:
        yield space


@pytest.fixture
def student(bed, user):
    """Makes the user one whose rights cover the namespace `team` alone."""
    user.env["KUBECONFIG"] = bed.env["TEST_LIMITED_KUBECONFIG"]
    space = Space(bed, "team")
    yield space
    space.kubectl("delete", "jobs,pods,secrets,pvc", "--all", "--grace-period=1")

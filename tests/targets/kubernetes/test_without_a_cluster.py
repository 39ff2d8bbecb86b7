import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulane.config.text import Text
from gpulane.errors import BadInput, Refused, Unreachable
from gpulane.gpu.card import GpuRequest
from gpulane.job.model import Job
from gpulane.launch.site import Run
from gpulane.launch.stream import marker
from gpulane.schedulers.kubernetes import placement, trouble
from gpulane.schedulers.kubernetes.connection import Address, ApiServer
from gpulane.schedulers.kubernetes.deployments import manifests as services
from gpulane.schedulers.kubernetes.jobs import job_manifest
from gpulane.schedulers.kubernetes.jobs.target import KubernetesTarget
from gpulane.schedulers.kubernetes.jobs.transcript import CLOSE, OPEN, Transcript
from gpulane.schedulers.kubernetes.settings import KubernetesSettings
from gpulane.store.folder import JobFolder

TEXT = st.lists(st.sampled_from([b"a", b"\n", b"\0", b"\x1e", OPEN[:5], b"\x1egpulane-"])).map(
    b"".join
)
VERSION = st.tuples(st.integers(1, 12), st.integers(0, 9))


class Kubelet:
    """Serves the lines that have been written so far, as the log endpoint does."""

    def __init__(self, data):
        rows = [row + b"\n" for row in data.split(b"\n")]
        rows[-1] = rows[-1][:-1]
        stamps = (
            f"2030-01-01T00:{n // 360:02}:{n // 6 % 60:02}.{n // 2 % 3}Z " for n in range(9999)
        )
        self.rows = [(stamp, row) for stamp, row in zip(stamps, rows, strict=False) if row]
        self.first, self.written = 0, len(self.rows)

    def path(self, *_):
        return ""

    @contextmanager
    def stream(self, method, path, params):
        since = params.get("sinceTime", "")[:19]
        rows = self.rows[self.first : self.written]
        yield SimpleNamespace(iter_bytes=lambda: (s.encode() + r for s, r in rows if s >= since))


def pull(path, kubelet, has_ended):
    folder = JobFolder(str(path))
    folder.create()
    transcript = Transcript(folder, "t0ken", "pod", (0, 1))
    transcript.pull(kubelet, "pod", has_ended=has_ended, is_framed=True)
    return transcript


@settings(max_examples=40)
@given(st.lists(st.tuples(TEXT, TEXT), max_size=6), st.lists(st.integers(0, 30), max_size=4))
def test_a_log_comes_apart_the_same_wherever_it_is_resumed(writes, pauses):
    frames = b"".join(out + OPEN + err + CLOSE for out, err in writes)
    kubelet = Kubelet(OPEN + CLOSE + frames + marker("t0ken") + b"0 1 exit 7 1\n")
    with TemporaryDirectory() as folder:
        for kubelet.written in sorted(pauses):
            pull(folder, kubelet, has_ended=False)
        kubelet.written = len(kubelet.rows)
        transcript = pull(folder, kubelet, has_ended=True)
        for at, stream in enumerate(("out", "err")):
            log = Path(folder, f"tasks/0.1.{stream}")
            assert (log.read_bytes() if log.exists() else b"") == b"".join(w[at] for w in writes)
        assert transcript.attempts()[0].exit_code == 7 and not transcript.cursor.has_gap


def test_a_rotated_log_is_noticed_and_its_rest_is_kept(tmp_path):
    kubelet = Kubelet(OPEN + CLOSE + b"".join(b"%d\n" % n for n in range(20)))
    kubelet.written = 3
    assert not pull(tmp_path, kubelet, has_ended=False).cursor.has_gap
    kubelet.first, kubelet.written = 19, 21
    assert pull(tmp_path, kubelet, has_ended=True).cursor.has_gap
    assert (tmp_path / "tasks/0.1.out").read_text() == "0\n1\n18\n19\n"


@pytest.mark.parametrize("was_read", [False, True])
def test_a_log_that_is_empty_just_after_a_rotation_is_not_taken_for_whole(tmp_path, was_read):
    kubelet = Kubelet(OPEN + CLOSE + b"a\n")
    if was_read:
        pull(tmp_path, kubelet, has_ended=False)
    kubelet.first = kubelet.written
    assert pull(tmp_path, kubelet, has_ended=True).cursor.has_gap


@pytest.mark.parametrize(
    ("silence", "is_watched", "is_doubted"),
    [(1, False, False), (60, False, True), (60, True, False)],
)
def test_a_late_first_line_of_an_image_s_own_command_is_doubted(
    tmp_path, monkeypatch, silence, is_watched, is_doubted
):
    kubelet, folder = Kubelet(b"first\n"), JobFolder(str(tmp_path))
    folder.create()
    began = trouble.seconds("2030-01-01T00:00:00Z") - silence
    for second in range(silence + 1) if is_watched else [silence]:
        monkeypatch.setattr("time.time", lambda now=began + second: now)
        kubelet.written = int(second == silence)
        transcript = Transcript(folder, "t0ken", "pod", (0, 1))
        transcript.pull(kubelet, "pod", has_ended=False, is_framed=False, began=began)
    assert transcript.cursor.may_lack_start == is_doubted


def admits(spec, labels):
    def passes(key, operator, values):
        if operator in ("In", "NotIn"):
            return (labels.get(key) in values) == (operator == "In")
        low, high = (values[0], labels.get(key))[:: 1 if operator == "Gt" else -1]
        return key in labels and int(low) < int(high)

    required = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    terms = required["nodeSelectorTerms"]
    return any(all(passes(**test) for test in term["matchExpressions"]) for term in terms)


@given(VERSION, VERSION, VERSION, VERSION, VERSION, st.sampled_from(placement.CUDA_LABELS))
def test_affinity_orders_versions_as_numbers_do(low, high, cuda, card, driver, cuda_label):
    spec = {}
    request = GpuRequest(min_capability=low, max_capability=high, cuda=cuda)
    for choice in placement.card_choices(request, ()):
        placement.require(spec, choice)
    labels = {
        f"{label}.{part}": str(number)
        for label, version in ((placement.CAPABILITY_LABEL, card), (cuda_label, driver))
        for part, number in zip(("major", "minor"), version, strict=True)
    }
    assert admits(spec, labels) == (low <= card <= high and cuda <= driver)


@pytest.mark.parametrize(
    ("image", "architecture"),
    [
        ("nvidia/cuda-ppc64le:11.0", "ppc64le"),
        ("nvcr.io/nvidia/l4t-base:r35", "arm64"),
        ("arm64.example.org/train:3", None),
        ("example/tool:amd64-arm64", None),
        ("example/farm64:1", None),
    ],
)
def test_an_image_s_name_may_give_its_architecture(image, architecture):
    assert placement.image_architecture(image) == architecture


@pytest.mark.parametrize(
    ("nodes", "preemption", "event", "is_permanent"),
    [
        ("2 node(s) had untolerated taint {lab: a}", "2 Preemption is not helpful", "", True),
        ("2 Insufficient nvidia.com/gpu", "2 Preemption is not helpful", "TriggeredScaleUp", False),
        ("2 node(s) were unschedulable", "2 Preemption is not helpful", "", False),
        (
            "2 Insufficient nvidia.com/gpu",
            "1 No preemption victims found, 1 Preemption is not helpful",
            "",
            False,
        ),
    ],
    ids=["taint", "autoscaler", "cordoned", "busy"],
)
def test_a_pod_is_given_up_only_when_no_node_can_come(nodes, preemption, event, is_permanent):
    message = f"0/2 nodes are available: {nodes}. preemption: 0/2 nodes are available: {preemption}"
    unplaced = {"type": "PodScheduled", "status": "False", "message": f"{message} for scheduling."}
    pod = {"metadata": {"creationTimestamp": "2020-01-01T00:00:00Z"}, "spec": {}}
    found = trouble.of_pod(
        pod | {"status": {"conditions": [unplaced]}}, lambda: [{"reason": event}]
    )
    assert found.is_permanent == is_permanent


JUNK = st.sampled_from([None, "", "text", 1, 0.5, [], [1], [{}], {}, {"a": []}])
DEPLOYMENT = """{"apiVersion": "extensions/v1beta1", "kind": "Deployment",
"metadata": {"name": "a"},
"spec": {"replicas": 1, "strategy": {"rollingUpdate": {"maxUnavailable": "25%"}}, "template": {
"metadata": {"labels": {"a": "b"}}, "spec": {"tolerations": [{"key": "a"}], "affinity": {
"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{
"matchExpressions": [{"key": "a"}]}]}}}, "initContainers": [{"env": [{"name": "A"}]}],
"containers": [
{"image": "cuda-ppc64le", "resources": {"limits": {"nvidia.com/gpu": 1}}}]}}}}"""


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        yield from slots(value[key]) if isinstance(value[key], dict | list) else ()


@settings(max_examples=150)
@given(st.data(), JUNK)
def test_a_misshapen_manifest_is_refused_at_its_line_or_left_to_the_server(data, junk):
    manifest = json.loads(DEPLOYMENT)
    places = list(slots(manifest))
    holder, key = places[data.draw(st.integers(0, len(places) - 1))]
    holder[key] = junk
    try:
        [draft] = services.from_yaml(Text(content=json.dumps(manifest, indent=1), origin="a.yaml"))
    except BadInput as error:
        assert error.where.startswith("a.yaml:")
        return
    if draft.is_deployment:
        spec = draft.manifest["spec"]["template"]["spec"]
        placement.place(spec, None, None)
        for container in placement.containers_of(spec):
            placement.hide_gpus(container)
            assert placement.gpus_of(container) or container["env"][-1]["value"] == "void"


def main_of(**keys):
    run = Run(id="1", token="t0ken", job=Job(**keys))
    manifest = job_manifest.job_manifest(run, KubernetesSettings(), None, has_depot=False)
    return job_manifest.main_container(manifest["spec"]["template"]["spec"])


def test_native_may_swap_the_kind_of_gpu_but_not_the_command():
    def native(**main):
        return {"kubernetes": (json.dumps({"spec": {"containers": [{"name": "main", **main}]}}),)}

    shared = {"limits": {"nvidia.com/gpu.shared": 1}}
    main = main_of(command="true", native=native(resources=shared))
    assert main["resources"]["limits"] == shared["limits"]
    assert main_of(native=native(args=["--fast"]))["args"] == ["--fast"]
    with pytest.raises(Refused, match="given twice"):
        main_of(command="true", native=native(args=["--fast"]))


@pytest.mark.parametrize(
    ("fragment", "problem"),
    [
        ("job: {spec: {parallelism: 2}}", "the Job's parallelism"),
        ("job: {spec: {successPolicy: {rules: []}}}", "'pack' under a successPolicy"),
        ("job: [a]", "'job' takes"),
        ("objects: [{kind: Secret}]", "has no apiVersion"),
    ],
)
def test_what_native_cannot_have_is_refused_and_not_dropped(fragment, problem):
    with pytest.raises((Refused, BadInput), match=problem):
        main_of(command="true", array=4, pack=2, native={"kubernetes": (fragment,)})


def test_kubernetes_itself_puts_the_task_s_number_in_the_env_of_an_image_s_own_command():
    variables = main_of(array=2, env={"RUN": "$(HOME)-{{task}}"}, expands=("env.RUN",))["env"]
    assert variables[-1] == {"name": "RUN", "value": "$$(HOME)-$(GPULANE_TASK)"}


def test_an_image_s_own_command_can_have_a_counter_but_no_other_sweep():
    assert "N" in [each["name"] for each in main_of(sweep={"N": ("0", "1")})["env"]]
    with pytest.raises(Refused, match="'sweep'"):
        main_of(sweep={"N": ("1", "2")})


def test_without_the_hand_over_an_image_keeps_its_view_of_the_gpus():
    for hand_over in (True, False):
        main = main_of(command="true", gpus=GpuRequest(count=0), hand_over=hand_over)
        assert ("NVIDIA_VISIBLE_DEVICES" in [each["name"] for each in main["env"]]) == hand_over


def test_kubeconfigs_merge_as_in_kubectl(tmp_path):
    context = {"cluster": "lab", "namespace": "vision"}
    first = {"current-context": "mine", "contexts": [{"name": "mine", "context": context}]}
    second = {
        "current-context": "other",
        "contexts": [{"name": "mine", "context": {"cluster": "x"}}],
    }
    second["clusters"] = [{"name": "lab", "cluster": {"server": "https://lab.invalid"}}]
    for name, content in {"a": first, "b": second}.items():
        (tmp_path / name).write_text(json.dumps(content))
    paths = f"{tmp_path}/a:{tmp_path}/absent:{tmp_path}/b"
    cluster = ApiServer(Address(kubeconfig=paths))
    assert (cluster.server, cluster.namespace) == ("https://lab.invalid", "vision")
    with pytest.raises(BadInput, match="Did you mean 'mine'"):
        ApiServer(Address(kubeconfig=paths, context="mien"))
    with pytest.raises(Unreachable, match="no longer leads"):
        ApiServer(Address(kubeconfig=paths, server="https://earlier.invalid"))
    with pytest.raises(Unreachable, match="no kubeconfig"):
        ApiServer(Address(kubeconfig=f"{tmp_path}/absent"))


def test_the_descriptor_is_light_and_a_missing_extra_is_named(tmp_path):
    script = f"""
import sys, gpulane, gpulane.schedulers.kubernetes
print(*sys.modules)
sys.modules.update(dict.fromkeys(["lightkube", "httpx2", "httpcore2", "wsproto"]))
client = gpulane.Client({str(tmp_path)!r})
for use in (client.gpus, client.deployments):
    try:
        use("kubernetes")
    except gpulane.Refused as error:
        print(error)
"""
    loaded, *errors = subprocess.check_output(
        [sys.executable, "-c", script], text=True
    ).splitlines()
    assert not {"lightkube", "httpx2", "yaml"} & set(loaded.split())
    assert [error.partition(":")[0] for error in errors] == [
        "this needs the extra 'kubernetes'"
    ] * 2


def test_a_handle_of_release_0_1_loads_and_is_stored_as_before():
    place = {"kubeconfig": "/a", "context": "lab", "namespace": "team", "server": "https://lab"}
    stored = {"cluster": place, "force": True, "has_depot": False}
    handle = msgspec.convert(stored, KubernetesTarget.handle_type)
    assert (handle.cluster.namespace, handle.force, handle.has_depot) == ("team", True, False)
    assert msgspec.to_builtins(handle) == stored

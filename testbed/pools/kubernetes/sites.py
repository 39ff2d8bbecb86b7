"""The pool's site profiles. Each changes a running cluster, and notes how to undo that.

Kueue, the autoscaler, NVIDIA's DRA driver and a cloud's admission rules are stood in for. The
scheduler, the controllers and the kubelet that act on them are real.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from testbed import driver
from testbed.pools.kubernetes import config
from testbed.pools.kubernetes.config import ADDRESS, CARDS, GPU, NODE

if TYPE_CHECKING:
    from testbed.pools.kubernetes.cluster import Kubernetes

HERE = Path(__file__).resolve().parent
CARD_LABEL, CARD_WORD = "cloud.google.com/gke-accelerator", "nvidia-tesla-a100"
TAINT = "node.kubernetes.io/out-of-service"
TAINT_S = 45
PROMPT = "To sign in, open https://login.example.org/device and enter the code K7QX"
ADMISSION = "admissionregistration.k8s.io/v1"
WEBHOOK_PORT = 9443

Profile = Callable[["Kubernetes", ExitStack], None]
PROFILES: dict[str, Profile] = {}
SUMMARIES: dict[str, str] = {}


def profile(function: Profile) -> Profile:
    """Offer a function as the profile of its name. Its docstring is the summary."""
    name = function.__name__.replace("_", "-")
    PROFILES[name], SUMMARIES[name] = function, function.__doc__ or ""
    return function


@profile
def mounted_driver(pool: Kubernetes, undo: ExitStack) -> None:
    """The driver is only mounted at /usr/local/nvidia, on no search path."""
    # The real nvidia-smi needs libnvidia-ml.so.1, where the stand-in is linked statically.
    script = """#!/bin/sh
        case :$LD_LIBRARY_PATH: in *:/usr/local/nvidia/lib64:*) exec "$0.static" "$@" ;; esac
        echo "NVIDIA-SMI couldn't find libnvidia-ml.so library in your system."
        exit 12
    """
    pool.bed.write(pool.folder / "mounted-smi", script, 0o755)
    undo.callback((pool.folder / "mounted-smi").unlink)


@profile
def cloud_labels(pool: Kubernetes, undo: ExitStack) -> None:
    """The node has a cloud's label for its card, and none of NVIDIA's."""
    _label(pool, undo, {CARD_LABEL: CARD_WORD})


@profile
def strict_admission(pool: Kubernetes, undo: ExitStack) -> None:
    """As cloud-labels. A GPU Pod must select its card, and no other may tolerate GPU nodes."""
    has_gpu = f"object.spec.containers.exists(c, '{GPU}' in c.resources.?limits.orValue({{}}))"
    selects = f"has(object.spec.nodeSelector) && '{CARD_LABEL}' in object.spec.nodeSelector"
    tolerates = f"object.spec.?tolerations.orValue([]).exists(t, t.?key.orValue('') == '{GPU}')"
    rules = {
        f"!{has_gpu} || {selects}": f"A Pod with GPUs must specify node selector '{CARD_LABEL}'.",
        f"{has_gpu} || !{tolerates}": f"A Pod without GPUs cannot tolerate '{GPU}'.",
        "!has(object.spec.affinity)": "A Pod cannot have an affinity to these labels.",
    }
    policy = {
        "matchConstraints": {"resourceRules": [_creation_of("", "pods")]},
        "validations": [{"expression": test, "message": text} for test, text in rules.items()],
    }
    binding = {"policyName": "strict", "validationActions": ["Deny"]}
    objects = [
        _object(ADMISSION, "ValidatingAdmissionPolicy", "strict", spec=policy),
        _object(ADMISSION, "ValidatingAdmissionPolicyBinding", "strict", spec=binding),
    ]
    overrides = json.dumps({"spec": {"tolerations": [{"key": GPU, "operator": "Exists"}]}})
    trial = ["run", "trial", "--image=a", "--dry-run=server", f"--overrides={overrides}"]
    cloud_labels(pool, undo)
    undo.callback(pool.bed.wait_for, "the policy to lapse", lambda: pool.tries(*trial))
    _create(pool, undo, objects)
    pool.bed.wait_for("the policy", lambda: not pool.tries(*trial))


@profile
def renamed_resource(pool: Kubernetes, undo: ExitStack) -> None:
    """The cards are offered as nvidia.com/a100, and nothing as nvidia.com/gpu."""
    _offer_as(pool, undo, "nvidia.com/a100")


@profile
def device_claims(pool: Kubernetes, undo: ExitStack) -> None:
    """The cards are offered only through Dynamic Resource Allocation."""
    bed, version, name = pool.bed, "resource.k8s.io/v1", "gpu.nvidia.com"
    if not bed.log("claim-plugin").exists():  # It stays, or Pods with claims could never end.
        pool.stand_in("claim_plugin", pool.folder / "claims")
        bed.wait_for("the DRA plugin", lambda: "registered" in bed.log("claim-plugin").read_text())
    facts = dict(line.split(" ", 1) for line in driver.describe(NODE, CARDS).splitlines())
    attributes = {
        "type": {"string": "gpu"},
        "productName": {"string": facts["name"]},
        "cudaComputeCapability": {"version": f"{facts['capability']}.0"},
        "cudaDriverVersion": {"version": f"{facts['cuda']}.0"},
    }
    devices = [
        {
            "name": f"gpu-{index}",
            "attributes": attributes | {"uuid": {"string": uuid}},
            "capacity": {"memory": {"value": f"{facts['memory']}Mi"}},
        }
        for index, uuid in enumerate(driver.uuids(NODE, len(CARDS)))
    ]
    whole = {"name": NODE, "generation": 1, "resourceSliceCount": 1}
    listing = {"driver": name, "nodeName": NODE, "pool": whole, "devices": devices}
    selectors = [{"cel": {"expression": f"device.driver == '{name}'"}}]
    objects = [
        _object(version, "DeviceClass", name, spec={"selectors": selectors}),
        _object(version, "ResourceSlice", NODE, spec=listing),
    ]
    _label(pool, undo, {})
    _create(pool, undo, objects)
    _offer_as(pool, undo, "")


@profile
def quota_queue(pool: Kubernetes, undo: ExitStack) -> None:
    """A queue like Kueue's holds Jobs back, with a quota of one GPU."""
    group = "kueue.x-k8s.io"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    kinds = [
        _object(
            "apiextensions.k8s.io/v1",
            "CustomResourceDefinition",
            f"{kind.lower()}s.{group}",
            spec={
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": f"{kind.lower()}s"},
                "versions": [
                    {"name": "v1beta2", "served": True, "storage": True, "schema": schema}
                ],
            },
        )
        for kind in ("LocalQueue", "Workload")
    ]
    trusted = base64.b64encode(pool.certificate.read_bytes()).decode()
    webhook = {
        "name": f"jobs.{group}",
        "clientConfig": {"url": f"https://{ADDRESS}:{WEBHOOK_PORT}", "caBundle": trusted},
        "rules": [_creation_of("batch", "jobs")],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    objects = [_object(ADMISSION, "MutatingWebhookConfiguration", "queue", webhooks=[webhook])]
    for namespace in ("default", config.LIMITED_NAMESPACE):
        objects.append(_object(f"{group}/v1beta2", "LocalQueue", "default"))
        objects[-1]["metadata"]["namespace"] = namespace
    trial = ["create", "job", "trial", "--image=a", "--dry-run=server", "--output=json"]
    _create(pool, undo, kinds)
    pool.kubectl("wait", "--for=condition=Established", "crd", "--all")
    _start(pool, undo, "quota_queue", ADDRESS, str(WEBHOOK_PORT), pool.certificate, pool.key)
    undo.callback(
        pool.bed.wait_for, "the webhook to lapse", lambda: group not in pool.tries(*trial)
    )
    _create(pool, undo, objects)
    pool.bed.wait_for("the queue's webhook", lambda: group in pool.tries(*trial))


@profile
def scale_from_zero(pool: Kubernetes, undo: ExitStack) -> None:
    """No node has a GPU until an autoscaler adds one, for a Pod that asks in the cloud's labels."""
    status = _object("v1", "ConfigMap", "cluster-autoscaler-status")
    status["metadata"]["namespace"] = "kube-system"
    _label(pool, undo, {"cloud.google.com/gke-nodepool": "default", CARD_LABEL: None})
    _create(pool, undo, [status])
    _offer_as(pool, undo, "")
    _start(pool, undo, "autoscaler", NODE, pool.switch, f"{CARD_LABEL}={CARD_WORD}")


@profile
def passing_taint(pool: Kubernetes, undo: ExitStack) -> None:
    """The node is out of service until a Pod has waited for 45 seconds."""
    pool.kubectl("taint", "node", NODE, f"{TAINT}:NoSchedule")
    script = f"""
        until [ "$(kubectl get pods -A -o name --field-selector=spec.nodeName=)" ]; do sleep 1; done
        sleep {TAINT_S} & trap 'kill $!; exit' TERM; wait
        kubectl taint node {NODE} {TAINT}- || :
    """
    undo.callback(pool.tries, "taint", "node", NODE, f"{TAINT}-")
    repair = pool.bed.daemon("repair", ["sh", "-c", script], pool.admin_env)
    undo.callback(repair.wait)  # or a later wait would take its exit code for a daemon's failure
    undo.callback(repair.terminate)


@profile
def login_prompt(pool: Kubernetes, undo: ExitStack) -> None:
    """The user logs in through a plug-in that prints a device code and gives a certificate."""
    bed, path = pool.bed, Path(pool.bed.env["KUBECONFIG"])
    subject = f"/O=system:masters/CN={bed.user}"
    key = bed.admin("openssl genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-256")
    signing = f"-subj {subject} -CA {pool.certificate} -CAkey {pool.key}"
    bed.write(pool.folder / "user.key", key, 0o600)
    certificate = bed.admin(f"openssl req -x509 -key {pool.folder}/user.key {signing}")
    version = "client.authentication.k8s.io/v1"
    status = {"clientCertificateData": certificate, "clientKeyData": key}
    answer = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})
    script = f"#!/bin/sh\necho '{PROMPT}' >&2\ncat <<'END'\n{answer}\nEND\n"
    bed.write(pool.folder / "log-in", script, 0o755)
    plugin = {"apiVersion": version, "command": f"{pool.folder}/log-in"}
    before = path.read_text()
    users = [{"name": "user", "user": {"exec": plugin | {"interactiveMode": "IfAvailable"}}}]
    path.write_text(json.dumps(json.loads(before) | {"users": users}))
    undo.callback(path.write_text, before)


def _object(version: str, kind: str, name: str, **fields: object) -> dict[str, Any]:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}


def _creation_of(group: str, resource: str) -> dict[str, list[str]]:
    """An admission rule."""
    rule = {"apiGroups": [group], "apiVersions": ["v1"], "resources": [resource]}
    return rule | {"operations": ["CREATE"]}


def _create(pool: Kubernetes, undo: ExitStack, objects: list[dict[str, Any]]) -> None:
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    pool.kubectl("create", "--validate=false", "--filename=-", input=text)
    undo.callback(pool.kubectl, "delete", "--ignore-not-found", "--filename=-", input=text)


def _label(pool: Kubernetes, undo: ExitStack, labels: Mapping[str, str | None]) -> None:
    """Give the node these labels in place of those of NVIDIA's feature discovery."""

    def patch(changes: Mapping[str, str | None]) -> None:
        text = json.dumps({"metadata": {"labels": changes}})
        pool.kubectl("patch", "node", NODE, "--type=merge", f"--patch={text}")

    patch({**dict.fromkeys(pool.gpu_labels), **labels})
    undo.callback(patch, {**dict.fromkeys(labels), **pool.gpu_labels})


def _offer_as(pool: Kubernetes, undo: ExitStack, resource: str) -> None:
    undo.callback(pool.offer_gpus, GPU)
    pool.offer_gpus(resource)


def _start(pool: Kubernetes, undo: ExitStack, name: str, *arguments: str | Path) -> None:
    daemon = pool.stand_in(name, *arguments)
    undo.callback(daemon.wait)
    undo.callback(daemon.kill)

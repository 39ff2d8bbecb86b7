"""A stand-in for Kueue: `quota_queue.py ADDRESS PORT CERTIFICATE KEY`. All queues share one GPU.

It follows Kueue's rules for a Job. A webhook gives it the namespace's default queue and suspends
it. Its Pods are one Workload, admitted whole unless the Job has the annotation for fewer.
"""

import base64
import json
import ssl
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import api  # type: ignore[import-not-found]

GROUP = "kueue.x-k8s.io"
API = f"/apis/{GROUP}/v1beta2"
QUEUE, LEAST, OWNER = (
    f"{GROUP}/{name}" for name in ("queue-name", "job-min-parallelism", "job-uid")
)
GPU, QUOTA = "nvidia.com/gpu", 1


def queues(namespace: str) -> list[str]:
    found = api.items(f"{API}/namespaces/{namespace}/localqueues")
    return [each["metadata"]["name"] for each in found]


def pod_count(job: Any) -> int:
    spec = job["spec"]
    return int(min(spec["parallelism"], spec.get("completions", spec["parallelism"])))


def review(job: Any, namespace: str) -> dict[str, object]:
    """The webhook's answer to a new Job."""
    least = job["metadata"].get("annotations", {}).get(LEAST)
    if least is not None and not 0 < int(least) < pod_count(job):
        problem = f"{LEAST} should be between 0 and {pod_count(job) - 1}"
        return {"allowed": False, "status": {"message": problem}}
    default = {QUEUE: "default"} if "default" in queues(namespace) else {}
    labels = default | job["metadata"].get("labels", {})
    if QUEUE not in labels:
        return {"allowed": True}
    values = {"/metadata/labels": labels, "/spec/suspend": True}
    patch = json.dumps([{"op": "add", "path": path, "value": new} for path, new in values.items()])
    encoded = base64.b64encode(patch.encode()).decode()
    return {"allowed": True, "patchType": "JSONPatch", "patch": encoded}


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = asked.pop("request")
        response = review(request["object"], request["namespace"]) | {"uid": request["uid"]}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(asked | {"response": response}).encode())


def gpus_each(job: Any) -> int:
    containers = job["spec"]["template"]["spec"]["containers"]
    return sum(int(each["resources"].get("limits", {}).get(GPU, 0)) for each in containers)


def verdict(job: Any, used: int) -> tuple[int, str]:
    """How many of a suspended Job's Pods are admitted, and the Workload's message."""
    metadata, each, count = job["metadata"], gpus_each(job), pod_count(job)
    if metadata["labels"][QUEUE] not in queues(metadata["namespace"]):
        return 0, f"LocalQueue {metadata['labels'][QUEUE]} doesn't exist"
    least = int(metadata.get("annotations", {}).get(LEAST, count))
    if (room := min(count, (QUOTA - used) // each) if each else count) >= least:
        return room, "Quota reserved in ClusterQueue cards"
    start, needed = "couldn't assign flavors to pod set main: insufficient", least * each
    if needed > QUOTA:
        return 0, f"{start} quota for {GPU}, request ({needed}) > maximum capacity ({QUOTA})"
    return 0, f"{start} unused quota for {GPU}, {needed + used - QUOTA} more needed"


def report(job: Any, is_admitted: bool, message: str) -> None:
    """Make the Job's Workload, or bring it up to date."""
    name, namespace, uid = (job["metadata"][key] for key in ("name", "namespace", "uid"))
    status = {"conditions": [{"type": "QuotaReserved", "status": str(is_admitted)}]}
    status["conditions"][0]["message"] = message
    path = f"{API}/namespaces/{namespace}/workloads"
    if not (found := api.items(f"{path}?labelSelector={OWNER}={uid}")):
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
        metadata = {"name": f"job-{name}-{uid[:5]}", "labels": {OWNER: uid}}
        workload = {"apiVersion": API.removeprefix("/apis/"), "kind": "Workload", "status": status}
        api.call("POST", path, workload | {"metadata": metadata | {"ownerReferences": [owner]}})
    elif found[0]["status"] != status:
        api.call("PATCH", f"{path}/{found[0]['metadata']['name']}", {"status": status})


def admit() -> None:
    jobs = api.items(f"/apis/batch/v1/jobs?labelSelector={QUEUE}")
    ends = ("Complete", "Failed")
    jobs = [
        j for j in jobs if all(c["type"] not in ends for c in j["status"].get("conditions", ()))
    ]
    used = sum(pod_count(job) * gpus_each(job) for job in jobs if not job["spec"]["suspend"])
    for job in sorted(jobs, key=lambda job: job["metadata"]["creationTimestamp"]):
        if job["spec"]["suspend"]:
            count, message = verdict(job, used)
            report(job, count > 0, message)
            if count:
                path = "/apis/batch/v1/namespaces/{namespace}/jobs/{name}".format(**job["metadata"])
                api.call("PATCH", path, {"spec": {"suspend": False, "parallelism": count}})
                used += count * gpus_each(job)


if __name__ == "__main__":
    address, port, certificate, key = sys.argv[1:]
    server = ThreadingHTTPServer((address, int(port)), Webhook)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    api.keep_doing(admit)

"""Manifests for the tests of the Deployments' pages."""

import json

IMAGE = "nvidia/cuda:8.0-runtime"
IDLE = "trap exit TERM; sleep 600 & wait"
ONE_GPU = {"limits": {"nvidia.com/gpu": 1}}


def container(name, script=IDLE, **fields):
    return {"name": name, "image": IMAGE, "command": ["sh", "-c", script], **fields}


def manifest(kind, name, namespace=None, version="v1", **fields):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


def deployment(name, *containers, namespace=None, **pod):
    pod = {"containers": containers, "terminationGracePeriodSeconds": 1, **pod}
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    return manifest("Deployment", name, namespace, "apps/v1", spec=spec)


def text(*manifests):
    return "\n---\n".join(map(json.dumps, manifests))

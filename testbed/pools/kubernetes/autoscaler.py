"""A stand-in for the cluster autoscaler: `autoscaler.py NODE SWITCH LABEL=VALUE...`.

Its one node group is empty, and it knows only these labels of the node that it would add. Once
a waiting Pod could use that node, it says so in an event. A few seconds later NODE gets the labels
and, through the device plugin's SWITCH file, its GPUs.
"""

import sys
import time
from pathlib import Path
from typing import Any

import api  # type: ignore[import-not-found]

GPU = "nvidia.com/gpu"
DELAY_S = 3
NODE, SWITCH = sys.argv[1:3]
LABELS = dict(word.split("=") for word in sys.argv[3:])
answered = set()


def would_fit(spec: Any) -> bool:
    def passes(key: str, operator: str, values: Any = ()) -> bool:
        if operator in ("In", "NotIn"):
            return (LABELS.get(key) in values) == (operator == "In")
        return operator == ("Exists" if key in LABELS else "DoesNotExist")

    affinity = spec.get("affinity", {}).get("nodeAffinity", {})
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {})
    return spec.get("nodeSelector", {}).items() <= LABELS.items() and any(
        all(passes(**test) for test in term.get("matchExpressions", ()))
        for term in required.get("nodeSelectorTerms", [{}])
    )


def tell(pod: Any, reason: str, message: str) -> None:
    about = {key: pod["metadata"][key] for key in ("name", "namespace", "uid")}
    event = {
        "metadata": {"generateName": f"{about['name']}."},
        "involvedObject": about | {"kind": "Pod"},
        "source": {"component": "cluster-autoscaler"},
        "lastTimestamp": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
    }
    path = f"/api/v1/namespaces/{about['namespace']}/events"
    api.call("POST", path, event | {"reason": reason, "message": message})
    answered.add(about["uid"])


def scale_up() -> bool:
    for pod in api.unplaced_pods():
        limits = (each["resources"].get("limits", {}) for each in pod["spec"]["containers"])
        if pod["metadata"]["uid"] in answered or all(GPU not in each for each in limits):
            continue
        if not would_fit(pod["spec"]):
            lack = "1 node(s) didn't match Pod's node affinity/selector"
            tell(pod, "NotTriggerScaleUp", f"pod didn't trigger scale-up: {lack}")
            continue
        tell(pod, "TriggeredScaleUp", "pod triggered scale-up: [{gpus 0->1 (max: 1)}]")
        time.sleep(DELAY_S)
        api.call("PATCH", f"/api/v1/nodes/{NODE}", {"metadata": {"labels": LABELS}})
        Path(SWITCH).write_text(GPU)
        return True
    return False


if __name__ == "__main__":
    api.keep_doing(scale_up)

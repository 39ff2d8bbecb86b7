"""A stand-in for the kubelet plugin of NVIDIA's DRA driver: `claim_plugin.py FOLDER`.

The real one answers with CDI devices, which this containerd is too old for. This one leaves the
indices of a container's cards in FOLDER/NAMESPACE/POD/CONTAINER/CLAIM, where runtime.py looks.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import api  # type: ignore[import-not-found]
import grpc  # type: ignore[import-untyped]
from device_plugin import field, items  # type: ignore[import-not-found]

DRIVER = "gpu.nvidia.com"
SOCKET = f"/var/lib/kubelet/plugins_registry/{DRIVER}.sock"


def note_cards(namespace: str, name: str) -> None:
    claim = api.call(
        "GET", f"/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims/{name}"
    )
    results = claim["status"]["allocation"]["devices"]["results"]
    for user in claim["status"]["reservedFor"]:
        pod = api.call("GET", f"/api/v1/namespaces/{namespace}/pods/{user['name']}")
        known = [*pod["spec"]["resourceClaims"], *pod["status"].get("resourceClaimStatuses", ())]
        names = {each["name"] for each in known if each.get("resourceClaimName") == name}
        for container in pod["spec"]["containers"]:
            uses = [use for use in container["resources"].get("claims", ()) if use["name"] in names]
            cards = [
                result["device"].removeprefix("gpu-")
                for result in results
                if any(use.get("request") in (None, result["request"]) for use in uses)
            ]
            path = Path(sys.argv[1], namespace, user["name"], container["name"], name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(" ".join(cards))


def answer(request: bytes, *, prepares: bool) -> bytes:
    """Success for each claim in the request."""
    results = []
    for claim in items(request):
        namespace, uid, name = (part.decode() for part in items(claim))
        if prepares:
            note_cards(namespace, name)
        results.append(field(1, field(1, uid) + field(2, b"")))
    return b"".join(results)


def serve() -> None:
    about = field(1, "DRAPlugin") + field(2, DRIVER) + field(3, SOCKET) + field(4, "v1.DRAPlugin")
    services = {
        "pluginregistration.Registration": {
            "GetInfo": lambda *_: about,
            "NotifyRegistrationStatus": lambda *_: print("registered", flush=True) or b"",
        },
        "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": {
            "NodePrepareResources": lambda request, _: answer(request, prepares=True),
            "NodeUnprepareResources": lambda request, _: answer(request, prepares=False),
        },
    }
    handlers = [
        grpc.method_handlers_generic_handler(
            name, {key: grpc.unary_unary_rpc_method_handler(each) for key, each in methods.items()}
        )
        for name, methods in services.items()
    ]
    server = grpc.server(ThreadPoolExecutor(4), handlers)
    server.add_insecure_port(f"unix://{SOCKET}")
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    serve()

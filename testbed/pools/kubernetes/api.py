"""The admin's way to the API server, for the stand-ins that run as daemons. KUBECONFIG names it."""

import json
import os
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

_CONFIG = json.loads(Path(os.environ["KUBECONFIG"]).read_text())
_CLUSTER = _CONFIG["clusters"][0]["cluster"]
_TRUST = ssl.create_default_context(cafile=_CLUSTER["certificate-authority"])
_OPENER = urllib.request.build_opener(
    urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=_TRUST)
)


def call(method: str, path: str, body: object = None) -> Any:
    headers = {
        "Authorization": f"Bearer {_CONFIG['users'][0]['user']['token']}",
        "Content-Type": f"application/{'merge-patch+' * (method == 'PATCH')}json",
    }
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(_CLUSTER["server"] + path, data, headers, method=method)
    with _OPENER.open(request) as response:
        return json.load(response)


def items(path: str) -> list[Any]:
    return list(call("GET", path)["items"] or ())


def unplaced_pods() -> list[Any]:
    """The Pods that the scheduler has found no node for."""
    pods = items("/api/v1/pods?fieldSelector=status.phase=Pending,spec.nodeName=")
    return [pod for pod in pods if pod["status"].get("conditions")]


def keep_doing(step: Callable[[], object]) -> None:
    """Repeat a controller's step until it gives True. Objects may vanish under it."""
    while True:
        try:
            if step():
                return
        except urllib.error.URLError as error:
            print(error, flush=True)
        time.sleep(0.3)

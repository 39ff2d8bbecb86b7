"""Login plug-ins, against a server on the loopback that takes one token."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gpulane.errors import Unreachable
from gpulane.schedulers.kubernetes.connection import Address, ApiServer

VERSION = "client.authentication.k8s.io/v1"


class Picky(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.headers["Authorization"] == "Bearer good" else 401)
        self.end_headers()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass


@pytest.fixture
def cluster_with(tmp_path, monkeypatch):
    """Gives a function that connects through a plug-in with this script and these settings."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = HTTPServer(("127.0.0.1", 0), Picky)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def connect(script, **settings):
        (tmp_path / "log-in").write_text(f"#!/bin/sh\ncd {tmp_path}\n{script}\n")
        (tmp_path / "log-in").chmod(0o755)
        plugin = {"apiVersion": VERSION, "command": "./log-in", **settings}
        url = f"http://127.0.0.1:{server.server_port}"
        config = {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": url}}],
            "users": [{"name": "a", "user": {"exec": plugin}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        return ApiServer(Address(kubeconfig=f"{tmp_path}/config"))

    yield connect
    server.shutdown()
    server.server_close()


def giving(**status):
    return f"echo '{json.dumps({'status': status})}'"


def test_its_prompt_is_shown_and_it_runs_once_for_all_connections(cluster_with, tmp_path, capfd):
    script = f'echo enter ABC >&2; echo "$A $KUBERNETES_EXEC_INFO" >>runs; {giving(token="good")}'
    settings = {"env": [{"name": "A", "value": "b"}], "provideClusterInfo": True}
    for _ in range(2):
        cluster = cluster_with(script, **settings)
        assert cluster.call("GET", "/version") == {}
    [run] = (tmp_path / "runs").read_text().splitlines()
    spec = {"interactive": False, "cluster": {"server": cluster.server}}
    assert json.loads(run[2:]) == {"apiVersion": VERSION, "kind": "ExecCredential", "spec": spec}
    assert run.startswith("b ") and capfd.readouterr().err == "enter ABC\n"


@pytest.mark.parametrize(
    "first",
    [{"token": "revoked"}, {"token": "good", "expirationTimestamp": "2020-01-01T00:00:00Z"}],
)
def test_a_credential_that_is_refused_or_has_expired_is_renewed(cluster_with, tmp_path, first):
    script = f"if [ -e runs ]; then {giving(token='good')}; else {giving(**first)}; fi; echo >>runs"
    cluster = cluster_with(script)
    assert [cluster.call("GET", "/version") for _ in range(3)] == [{}] * 3
    assert (tmp_path / "runs").read_text() == "\n\n"


@pytest.mark.parametrize(
    ("script", "settings", "said"),
    [
        ("", {"command": "absent-log-in", "installHint": "Get it\nhere"}, "installed.*Get it here"),
        ("", {"interactiveMode": "Always"}, "needs a terminal"),
        ("exit 4", {}, "exit code 4"),
        ("echo hunter2", {}, "printed no ExecCredential"),
        (giving(), {}, "neither a token nor"),
        (giving(clientKeyData="hunter2"), {}, "without the other"),
        (giving(clientKeyData="hunter2", clientCertificateData="x"), {}, "can't be used"),
        (giving(token="hunter2"), {}, "doesn't accept your credentials"),
    ],
)
def test_a_plug_in_that_fails_is_explained(cluster_with, script, settings, said):
    with pytest.raises(Unreachable, match=f"(?s){said}") as error:
        cluster_with(script, **settings).call("GET", "/version")
    assert "hunter2" not in str(error.value)

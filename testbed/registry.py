"""A read-only image registry on a pool's loopback address, which holds the test image."""

import gzip
import hashlib
import json
import platform
import socket
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from testbed import image
from testbed.bed import REPOSITORY, Bed
from testbed.install import cached

ADDRESS, PORT = "127.0.0.1", 5000
NAME, TAG = "gpulane-test", "1"
MEDIA = "application/vnd.oci.image"
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def install() -> Path:
    archive = image.archive()
    return cached(f"{archive.parent.name}-registry", lambda folder: _publish(folder, archive))


def start(bed: Bed, host: str | None = None) -> None:
    name = f"registry-{host}" if host else "registry"
    serve = [sys.executable, "-Bum", "testbed.registry", str(install())]
    bed.daemon(name, serve, {"PYTHONPATH": str(REPOSITORY)}, host)
    plain_http = f'[[registry]]\nlocation = "{ADDRESS}:{PORT}"\ninsecure = true\n'
    bed.write("/etc/containers/registries.conf", plain_http)
    bed.wait_for("the registry", lambda: "serving" in bed.log(name).read_text())
    bed.env["TEST_REGISTRY_IMAGE"] = f"docker://{ADDRESS}:{PORT}/{NAME}:{TAG}"


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _publish(folder: Path, archive: Path) -> None:
    def store(kind: str, content: bytes) -> dict[str, object]:
        (folder / _digest(content)).write_bytes(content)
        return {"mediaType": f"{MEDIA}.{kind}", "digest": _digest(content), "size": len(content)}

    layer = archive.read_bytes()
    config = {
        "architecture": ARCHITECTURES.get(platform.machine(), platform.machine()),
        "os": "linux",
        "config": {"Env": [f"PATH={image.PATH}"], "Cmd": ["/bin/sh"]},
        "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{MEDIA}.manifest.v1+json",
        "config": store("config.v1+json", json.dumps(config).encode()),
        "layers": [store("layer.v1.tar+gzip", gzip.compress(layer, 1))],
    }
    (folder / TAG).symlink_to(
        str(store("manifest.v1+json", json.dumps(manifest).encode())["digest"])
    )


def _serve(folder: Path) -> None:
    kinds = ("manifests", "blobs")
    files = {f"/v2/{NAME}/{kind}/{file.name}": file for kind in kinds for file in folder.iterdir()}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self) -> None:
            self.describe()

        def do_GET(self) -> None:
            self.wfile.write(self.describe())

        def describe(self) -> bytes:
            status, kind, content = 200, "application/json", b"{}"
            if self.path in files:
                kind, content = f"{MEDIA}.manifest.v1+json", files[self.path].read_bytes()
            elif self.path != "/v2/":
                error = {"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}
                status, content = 404, json.dumps({"errors": [error]}).encode()
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("Docker-Content-Digest", _digest(content))
            self.end_headers()
            return content

        def handle(self) -> None:
            # Clients try TLS first, and fall back only when that fails.
            if self.request.recv(1, socket.MSG_PEEK) == b"\x16":
                self.request.recv(65536)
                self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            else:
                super().handle()

    with ThreadingHTTPServer((ADDRESS, PORT), Handler) as server:
        print("serving")
        server.serve_forever(poll_interval=3600)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))

"""Starts the cluster, and gives tests an admin's hold on it."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from testbed import admin, driver, hosts, image, ssh
from testbed.install import apt, make_folder, micromamba
from testbed.pool import DRIVER_FAULTS, Pool
from testbed.pools.kubernetes import config, images, sites
from testbed.pools.kubernetes.config import ADDRESS, CARDS, GPU, NODE

HERE = Path(__file__).resolve().parent
VERSION = "1.34"
ETCD = "http://127.0.0.1:2379"
CTR = ["ctr", "--namespace=k8s.io"]
# Go's programs spend much of their time collecting garbage, and waking threads that find no work.
THRIFTY = {"GOGC": "400", "GOMAXPROCS": "1"}


class Kubernetes(Pool):
    hostname = "login"
    faults = (*DRIVER_FAULTS, "shared-gpu")
    sites = sites.SUMMARIES
    cgroups = True

    def install(self) -> None:
        apt("containerd", "runc", "containernetworking-plugins", "openssl", "python3-grpcio")
        apt("socat", "python3-yaml")
        ssh.install()
        parts = [f"kubernetes-{part}={VERSION}" for part in ("server", "node", "client")]
        self._programs = micromamba(f"kubernetes-{VERSION}", *parts, "etcd=3.4") / "bin"
        image.archive()

    def start(self) -> None:
        bed = self.bed
        self.folder = make_folder(bed.dir / "kubernetes")
        self.certificate, self.key = self.folder / "cluster.crt", self.folder / "cluster.key"
        self.switch = self.folder / "offered"
        self.gpu_labels = {}
        if not bed.bare:
            self.gpu_labels = config.gpu_labels(driver.describe(NODE, CARDS), len(CARDS))
        hosts.hide_other_tools(bed)
        hosts.add_host(bed, NODE)
        self._write_credentials()
        self._daemon("etcd", f"--data-dir={self.folder}/etcd", "--unsafe-no-fsync")
        self._start_api_server()
        hosts.add_gpus(bed, NODE, CARDS, bed.fault)
        self._start_containerd()
        bed.wait_for("the API server", self._api_server_is_ready)
        self._start_controllers()
        self._start_kubelet()
        self._start_device_plugin()
        self._serve_pods()
        ssh.start(bed)
        admin.allow_root_logins(bed)
        objects = {"apiVersion": "v1", "kind": "List", "items": config.CLUSTER_OBJECTS}
        self.kubectl("create", "--validate=false", "--filename=-", input=json.dumps(objects))
        self._equip_user()
        bed.wait_for("the node to take Pods", self._node_is_ready)
        for namespace in ("default", config.LIMITED_NAMESPACE):
            self.kubectl("wait", "--for=create", "serviceaccount/default", "-n", namespace)
        # A controller fills in the limited user's role.
        self.kubectl("wait", "--for=jsonpath={.rules[0].verbs[0]}", "clusterrole/edit")
        if bed.site:  # It is never taken off, since it ends with the pool.
            sites.PROFILES[bed.site](self, ExitStack())

    def clear(self) -> None:
        def is_idle() -> bool:
            live = f"spec.nodeName={NODE},status.phase!=Succeeded,status.phase!=Failed"
            pods = json.loads(self.kubectl("get", f"--raw=/api/v1/pods?fieldSelector={live}"))
            asked = [each["resources"] for p in pods["items"] for each in p["spec"]["containers"]]
            return not re.search(r'"nvidia\.com/|"claims"', json.dumps(asked))

        self.bed.wait_for("the Pods that hold GPUs to go", is_idle)

    def await_any_image(self) -> None:
        """Wait until a deleted list of allowed images lapses, which takes about a second."""
        trial = "run", "trial", "--image=example.org/any", "--dry-run=server"
        self.bed.wait_for("the allowed images to lapse", lambda: self.tries(*trial))

    @contextmanager
    def site(self, name: str) -> Iterator[None]:
        """Follow a site profile for the length of a `with` block."""
        with ExitStack() as undo:
            sites.PROFILES[name](self, undo)
            yield

    def kubectl(self, *arguments: str, input: str | None = None) -> str:
        """Run kubectl as the admin, and give its output. A failure raises."""
        return self.bed.admin(
            [self._programs / "kubectl", self._as_admin, *arguments], input, env=THRIFTY
        )

    def tries(self, *arguments: str) -> str:
        """As `kubectl`, but a failure gives nothing."""
        command = [self._programs / "kubectl", self._as_admin, *arguments]
        done = self.bed.run(command, env=THRIFTY, root=True)
        return "" if done.returncode else done.stdout

    def offer_gpus(self, resource: str) -> None:
        """Have the device plugin offer the cards as this resource, or with "" not at all."""
        if self.bed.bare:
            return
        self.switch.write_text(resource)
        wanted = {resource: len(CARDS)} if resource else {}
        self.bed.wait_for("the node to show its GPUs", lambda: self._offered_gpus() == wanted)

    @property
    def admin_env(self) -> dict[str, str]:
        return {"KUBECONFIG": f"{self.folder}/admin.conf"}

    def stand_in(self, name: str, *arguments: str | Path) -> subprocess.Popen[str]:
        """Start one of this folder's programs on the node, with the admin's rights."""
        command = ["/usr/bin/python3", "-BEs", HERE / f"{name}.py", *arguments]
        return self.bed.daemon(name.replace("_", "-"), command, self.admin_env, host=NODE)

    def add_image(self, name: str, like: str = image.NAME) -> None:
        """Give an image on the node a further name, in full: `docker.io/library/python:3`."""
        self.bed.admin([*CTR, "images", "tag", "--force", like, name], host=NODE)

    def stop_controller(self) -> None:
        """Kill the API server. Running Pods carry on."""
        self._api_server.kill()
        self._api_server.wait()

    def start_controller(self) -> None:
        self._start_api_server()
        self.bed.wait_for("the API server", self._api_server_is_ready)

    @contextmanager
    def hanging_controller(self) -> Iterator[None]:
        """Within the block, the API server takes connections and answers nothing."""
        os.killpg(self._api_server.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self._api_server.pid, signal.SIGCONT)

    def _daemon(self, name: str, *options: str) -> subprocess.Popen[str]:
        return self.bed.daemon(name, [self._programs / name, *options], THRIFTY, host=NODE)

    def _write_json(self, name: str, content: object) -> Path:
        self.bed.write(self.folder / name, json.dumps(content))
        return self.folder / name

    def _write_credentials(self) -> None:
        """One key pair serves the API, signs service accounts' tokens and opens the kubelet."""
        self.bed.admin(f"""
            openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /O=system:masters/CN=cluster \
                -addext subjectAltName=IP:{ADDRESS},IP:{config.API_SERVICE} \
                -keyout {self.key} -out {self.certificate}
        """)
        users = {
            "admin": ("system:masters", "default"),
            self.bed.user: ("system:masters", "default"),
            config.LIMITED_USER: ("students", config.LIMITED_NAMESPACE),
        }
        rows = []
        for user, (group, namespace) in users.items():
            token = secrets.token_hex(16)
            rows.append(f"{token},{user},{user},{group}\n")
            self._write_json(f"{user}.conf", config.kubeconfig(self.certificate, token, namespace))
        self.bed.write(self.folder / "tokens.csv", "".join(rows), 0o600)
        self._as_admin = f"--kubeconfig={self.folder}/admin.conf"

    def _start_api_server(self) -> None:
        self._api_server = self._daemon(
            "kube-apiserver",
            f"--etcd-servers={ETCD}",
            "--watch-cache=false",  # the cache needs progress reports, which etcd 3.4 lacks
            f"--advertise-address={ADDRESS}",
            f"--tls-cert-file={self.certificate}",
            f"--tls-private-key-file={self.key}",
            f"--token-auth-file={self.folder}/tokens.csv",
            f"--client-ca-file={self.certificate}",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            f"--service-account-key-file={self.key}",
            f"--service-account-signing-key-file={self.key}",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=10.96.0.0/24",
            f"--kubelet-client-certificate={self.certificate}",
            f"--kubelet-client-key={self.key}",
            "--kubelet-preferred-address-types=InternalIP",
        )

    def _start_controllers(self) -> None:
        alone = (self._as_admin, "--leader-elect=false", "--secure-port=0")
        self._daemon("kube-scheduler", *alone)
        self._daemon(
            "kube-controller-manager",
            *alone,
            f"--service-account-private-key-file={self.key}",
            f"--root-ca-file={self.certificate}",
            "--enable-hostpath-provisioner",
            "--kube-api-qps=200",
            "--node-monitor-period=1s",
            "--node-startup-grace-period=24h",  # so that a test's Node with no kubelet stays up
        )

    def _start_containerd(self) -> None:
        bed, folder = self.bed, self.folder
        script = f"""#!/bin/sh
            case " $* " in *" create "*)
                /usr/bin/python3 -IS {HERE}/runtime.py {hosts.DRIVER} {folder} "$@" || exit
            esac
            exec runc "$@"
        """
        bed.write(folder / "runtime", script, 0o755)
        bed.write(folder / "containerd.toml", config.containerd(folder))
        self._write_json("cni/pods.conflist", config.CNI)
        bed.admin("mount --make-rshared /", host=NODE)
        bed.daemon(
            "containerd", ["containerd", "--config", folder / "containerd.toml"], THRIFTY, host=NODE
        )
        archive = folder / "images.tar"
        images.write_archive(archive)
        bed.admin([*CTR, "--connect-timeout=90s", "images", "import", archive], host=NODE)
        archive.unlink()

    def _start_kubelet(self) -> None:
        bed, folder = self.bed, self.folder
        script = ["mkdir -p /var/lib/kubelet /run/sysctl; cd /run/sysctl"]
        script += [f"mount --bind {make_folder(folder / 'kubelet')} /var/lib/kubelet"]
        for name, value in config.WANTED_SYSCTLS.items():  # The kubelet reads plain files instead.
            copy = Path(name).name
            script += [f"echo {value} >{copy}; mount --bind {copy} /proc/sys/{name}"]
        bed.admin("\n".join(script), host=NODE)
        labels = self.gpu_labels
        self._daemon(
            "kubelet",
            self._as_admin,
            f"--config={self._write_json('kubelet.json', config.kubelet(self.certificate))}",
            f"--node-ip={ADDRESS}",
            f"--node-labels={','.join(f'{name}={value}' for name, value in labels.items())}",
        )

    def _start_device_plugin(self) -> None:
        devices = driver.uuids(NODE, len(CARDS))
        if self.bed.fault == "shared-gpu":
            devices = [f"{devices[0]}::{share}" for share in range(len(CARDS))]
        socket = self.folder / "kubelet/device-plugins/kubelet.sock"
        self.bed.wait_for("the kubelet", socket.exists)  # At its start it deletes plugins' sockets.
        self.switch.write_text("" if self.bed.bare else GPU)
        self.stand_in("device_plugin", self.switch, *devices)

    def _serve_pods(self) -> None:
        """Let Pods reach the API server at its Service's address, in place of kube-proxy."""
        self.bed.admin(f"ip address add {config.API_SERVICE}/32 dev lo", host=NODE)
        ends = f"TCP-LISTEN:443,bind={config.API_SERVICE},fork,reuseaddr", f"TCP:{ADDRESS}:6443"
        self.bed.daemon("api-service", ["socat", *ends], host=NODE)

    def _equip_user(self) -> None:
        bed = self.bed
        commands = make_folder(self.folder / "bin")
        (commands / "kubectl").symlink_to(self._programs / "kubectl")
        bed.add_to_path(commands)
        users = {"KUBECONFIG": bed.user, "TEST_LIMITED_KUBECONFIG": config.LIMITED_USER}
        for variable, user in users.items():
            path = make_folder(bed.home / ".kube") / ("config" if user == bed.user else user)
            shutil.copy(self.folder / f"{user}.conf", path)
            bed.env[variable] = str(path)
        bed.env["TEST_IMAGE"] = image.NAME
        bed.admin(f"ip route add {config.POD_NETWORK} via {ADDRESS}")

    def _get(self, path: str) -> str:
        """The API server's answer, or nothing."""
        return self.tries("get", f"--raw={path}")

    def _api_server_is_ready(self) -> bool:
        return self._get("/readyz") == "ok"

    def _offered_gpus(self) -> dict[str, int]:
        capacity = json.loads(self._get(f"/api/v1/nodes/{NODE}"))["status"]["capacity"]
        counts = {name: count for name, count in capacity.items() if name.startswith("nvidia.com/")}
        return {name: int(count) for name, count in counts.items() if count != "0"}

    def _node_is_ready(self) -> bool:
        if not (answer := self._get(f"/api/v1/nodes/{NODE}")):
            return False
        node = json.loads(answer)
        gpus = int(node["status"].get("allocatable", {}).get("nvidia.com/gpu", 0))
        return not node["spec"].get("taints") and (self.bed.bare or gpus == len(CARDS))

"""The way into a running task: the Pod's exec, as a line."""

from __future__ import annotations

import os
import threading
from contextlib import ExitStack, suppress

from gpulane.errors import GpulaneError, Refused
from gpulane.schedulers.kubernetes import pod_exec
from gpulane.schedulers.kubernetes.connection import ApiServer
from gpulane.schedulers.kubernetes.jobs.job_manifest import OWN
from gpulane.schedulers.kubernetes.jobs.labels import MAIN
from gpulane.transport.line import ScriptLine, write_all

_REVIEWS = "authorization.k8s.io/v1"
# Output may be dropped when a command exits, so the shell stays until the client has it all.
_LINGER = "gpulane_linger_s=10"


def check_allowed(cluster: ApiServer) -> None:
    """Refuse `ports` for a user who may not exec in the namespace's Pods."""
    attributes = {"namespace": cluster.namespace, "resource": "pods", "subresource": "exec"}
    review = {
        "apiVersion": _REVIEWS,
        "kind": "SelfSubjectAccessReview",
        "spec": {"resourceAttributes": attributes | {"verb": "get"}},
    }
    answer = cluster.create(f"/apis/{_REVIEWS}/selfsubjectaccessreviews", review)
    if not answer["status"]["allowed"]:
        raise Refused(
            f"'ports' can't be honoured: you may not exec in the Pods of {cluster.namespace}",
            fix="Ask the cluster's admin for 'get' and 'create' on pods/exec.",
        )


def enter(
    cluster: ApiServer, pod: str, script: str, size: os.terminal_size | None, *, has_launcher: bool
) -> ScriptLine:
    """Start the script in the task's container. A thread carries its streams."""
    if has_launcher:
        command = [f"{OWN}/sh", "-c", f"PATH=$PATH:{OWN}/tools; cd {OWN} || exit\n"]
    else:
        command = ["sh", "-c", "gpulane_is_plain=1\n"]
    command[-1] += f"{_LINGER}\n{script}"
    wanted = "stdin", "stdout", "tty" if size else "stderr"
    stack = ExitStack()
    running = stack.enter_context(pod_exec.session(cluster, pod, MAIN, command, *wanted))
    (source, input), (output, sink), (errors, error_sink) = (os.pipe() for _ in range(3))
    sizes, has_left = [size], threading.Event()

    def carry() -> None:
        try:
            with stack:
                status = running.relay(source, sink, error_sink, lambda: sizes[-1], has_left.is_set)
            said = "" if pod_exec.exit_code(status) is not None else status.get("message", "")
        except (GpulaneError, OSError, ValueError) as error:  # the last: its socket was closed
            said = str(error)
        with suppress(OSError):
            write_all(sink if size else error_sink, said.encode())
        for end in source, sink, error_sink, *([errors] if size else []):
            os.close(end)

    threading.Thread(target=carry, daemon=True).start()
    return ScriptLine(
        input, output, None if size else errors, resize=sizes.append, hang_up=has_left.set
    )

"""Get credentials from a kubeconfig's `exec` plug-in, as kubectl does.

The plug-in's errors go straight to the user's, since that is where it prints a prompt or a device
code. What it gives is kept in memory, for all the connections of this process, until it expires.
"""

from __future__ import annotations

import json
import os
import subprocess
import threading
import time
from datetime import datetime
from typing import Any

import msgspec

from gpulane.errors import Unreachable

_LOG_IN = "Log in again, so that 'kubectl get pods' works."
_ONE_AT_A_TIME = threading.Lock()  # or two threads would both prompt
_KEPT: dict[str, Credential] = {}  # by the plug-in's settings


class Credential(msgspec.Struct, frozen=True, rename="camel"):
    """The `status` of a plug-in's answer."""

    token: str | None = None
    client_certificate_data: str | None = None  # as PEM
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None

    @property
    def has_expired(self) -> bool:
        return bool(
            self.expiration_timestamp and self.expiration_timestamp.timestamp() < time.time()
        )


class _Answer(msgspec.Struct):
    status: Credential


class Plugin:
    """One user's plug-in. `settings` is its `exec` entry, and `cluster` what it may be told."""

    def __init__(self, settings: dict[str, Any], cluster: dict[str, Any]) -> None:
        self._settings, self._cluster = settings, cluster
        self._command = str(settings["command"])
        self._key = json.dumps([settings, cluster], sort_keys=True, default=str)

    def credential(self, refused: Credential | None = None) -> Credential:
        """The credential in hand, or a new one if that has expired or is the `refused` one."""
        with _ONE_AT_A_TIME:
            kept = _KEPT.get(self._key)
            if kept is None or kept is refused or kept.has_expired:
                kept = _KEPT[self._key] = self._read(self._run())
            return kept

    def _run(self) -> bytes:
        settings = self._settings
        mode = settings.get("interactiveMode") or "IfAvailable"
        is_interactive = mode != "Never" and os.isatty(0)
        if mode == "Always" and not is_interactive:
            raise self._failure("needs a terminal", "Run the command in one.")
        spec: dict[str, Any] = {"interactive": is_interactive}
        if settings.get("provideClusterInfo"):
            spec["cluster"] = self._cluster
        asked = {"apiVersion": settings.get("apiVersion"), "kind": "ExecCredential", "spec": spec}
        variables = {each["name"]: each["value"] for each in settings.get("env") or ()}
        try:
            done = subprocess.run(
                [self._command, *(settings.get("args") or ())],
                env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": json.dumps(asked)},
                stdin=None if is_interactive else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                check=False,
            )
        except FileNotFoundError:
            hint = " ".join(str(settings.get("installHint") or "").split())
            raise self._failure(
                "is not installed", hint or "Install it, or add it to PATH."
            ) from None
        except OSError as error:
            raise self._failure(f"can't be run: {error.strerror}", "Check its file.") from None
        if done.returncode:
            raise self._failure(f"failed with exit code {done.returncode}", _LOG_IN)
        return done.stdout

    def _read(self, output: bytes) -> Credential:
        try:
            found = msgspec.json.decode(output, type=_Answer).status
        except msgspec.DecodeError:  # Its words could quote a token.
            raise self._failure("printed no ExecCredential", _LOG_IN) from None
        if bool(found.client_certificate_data) != bool(found.client_key_data):
            raise self._failure("gave a certificate or a key without the other", _LOG_IN)
        if not (found.token or found.client_key_data):
            raise self._failure("gave neither a token nor a certificate", _LOG_IN)
        return found

    def _failure(self, what: str, fix: str) -> Unreachable:
        return Unreachable(f"the kubeconfig's login plug-in {self._command} {what}", fix=fix)

"""Run the probe here, or pack it into a script for a job."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from gpulane.checks.probe.deep import main as deep_probe
from gpulane.checks.probe.judging import with_twins_warnings
from gpulane.checks.probe.packing import packed
from gpulane.checks.probe.record import Record, find_records
from gpulane.errors import BadInput, Refused, Unreachable
from gpulane.job.units import seconds_of

PROBE = Path(__file__).with_name("gpu_probe.py")
WRAPPER = Path(__file__).with_name("probe.sh")
DEEP_TESTS = deep_probe.TESTS
Deep = bool | str | Iterable[str] | None  # all the tests, none, or their names


class Options(Struct, frozen=True, kw_only=True):
    """What the probe is to do."""

    size: int = 2048  # rows of the matrix
    compute: bool = True  # else only list the GPUs, which disturbs no job
    reach: bool = False  # also list what can be reached without CUDA_VISIBLE_DEVICES
    timeout_s: float = 60  # for each step that calls the driver
    deep: tuple[str, ...] = ()  # of DEEP_TESTS
    burn_s: float = 60

    def deep_patience_s(self, gpus: int) -> float:
        """The longest that the deep tests may take on a host with this many GPUs."""
        return deep_probe.patience_s(self.deep, gpus, self.burn_s, self.timeout_s)

    def arguments(self) -> list[str]:
        """The options as the probe's command line."""
        values = [f"--size={self.size}", f"--timeout={self.timeout_s:g}"]
        if not self.compute:
            values.append("--list")
        if self.reach:
            values.append("--reach")
        if self.deep:
            values += [f"--deep={','.join(self.deep)}", f"--burn={self.burn_s:g}"]
        return values

    def source(self) -> str:
        """The Python program that takes these arguments. Only a deep one holds the deep tests."""
        if self.deep:
            return f"{packed(deep_probe.__name__)}\nsys.exit(entry.main())\n"
        return PROBE.read_text()


def checked_options(
    size: int,
    timeout: float | str,
    deep: Deep = None,
    burn: float | str | None = None,
    *,
    compute: bool = True,
    reach: bool = False,
) -> Options:
    """Options from what a user typed. Raises BadInput, before anything has been started.

    A time for the burn asks for that test too.
    """
    if not 2 <= size <= 16384:
        raise BadInput("the matrix must have from 2 to 16384 rows", where="--size")
    timeout_s = _checked_time(timeout, "--timeout")
    options = Options(size=size, timeout_s=timeout_s, compute=compute, reach=reach)
    tests = _checked_tests(deep)
    if burn is not None:
        tests.add("burn")
        options = replace(options, burn_s=_checked_time(burn, "--burn"))
    if tests and not compute:
        raise BadInput("the deep tests compute", where="--list", fix="Leave out one of the two.")
    return replace(options, deep=tuple(test for test in DEEP_TESTS if test in tests))


def _checked_time(time: float | str, flag: str) -> float:
    try:
        seconds = seconds_of(time)
    except BadInput as error:
        raise BadInput(error.message, where=flag, fix=error.fix) from None
    if not 0 < seconds <= 86400:
        raise BadInput("the time must be above zero, and a day at most", where=flag)
    return seconds


def _checked_tests(deep: Deep) -> set[str]:
    if deep is None or isinstance(deep, bool):
        return set(DEEP_TESTS if deep else ())
    names = list(deep) if isinstance(deep, Iterable) else [deep]
    if isinstance(deep, str):
        names = [name.strip() for name in deep.split(",")]
    for name in names:
        if name not in (*DEEP_TESTS, "all"):
            fix = f"Name some of {','.join(DEEP_TESTS)}, or none for all."
            raise BadInput(f"there is no deep test '{name}'", where="--deep", fix=fix)
    return set(DEEP_TESTS if "all" in names else names)


def in_turns(uuids: Sequence[str]) -> list[list[str]]:
    """What each run of the probe is shown: all cards together, and then each slice alone.

    A process sees one slice at most.
    """
    cards = [uuid for uuid in uuids if not uuid.startswith("MIG")]
    turns = [cards, *([uuid] for uuid in uuids if uuid not in cards)]
    return [turn for turn in turns if turn]


def script(options: Options) -> str:
    """One POSIX shell script that holds the whole probe, and so needs no file beside it."""
    arguments, source = shlex.join(options.arguments()), shlex.quote(options.source())
    return f"#!/bin/sh\nset -- {arguments}\nprobe_source={source}\n{WRAPPER.read_text()}"


def probe(
    *,
    compute: bool = True,
    reach: bool = False,
    size: int = 2048,
    timeout: float | str = "60s",
    deep: Deep = None,
    burn: float | str | None = None,
) -> Record:
    """Compute on each GPU that is visible here, or without `compute` only list them.

    `deep` is True for all the deep tests, or names some. `burn` is the time for that test.
    """
    options = checked_options(size, timeout, deep, burn, compute=compute, reach=reach)
    return with_twins_warnings(run_probe(options))


def run_probe(options: Options, env: Mapping[str, str] | None = None) -> Record:
    """Probe this machine, with `env` added to the environment."""
    if sys.platform != "linux":
        raise Refused(
            "the probe runs on Linux", fix="'gpulane verify --on NAME' runs it on a target."
        )
    done = subprocess.run(
        # On stdin, the source stays out of the list of processes.
        [sys.executable, "-I", "-", *options.arguments()],
        env={**os.environ, **(env or {})},
        input=options.source(),
        capture_output=True,
        text=True,
        errors="replace",
    )
    if records := find_records(done.stdout):
        return records[0]
    said = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
    if done.returncode == 2:
        raise BadInput(said.rpartition("error: ")[2])
    raise Unreachable(f"the probe ended without a record: {said}", fix=f"Run {PROBE} by hand.")

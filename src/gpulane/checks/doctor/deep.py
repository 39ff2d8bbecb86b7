"""Run the probe's deep tests on the node's GPUs that have just computed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from gpulane.checks.computed import computation, deep_checks
from gpulane.checks.probe.run import Options, in_turns, run_probe
from gpulane.diagnosis.findings import skipped
from gpulane.diagnosis.report import Check
from gpulane.gpu.card import Gpu
from gpulane.schedulers.local import locks


def deep_tests(options: Options, gpus: list[Gpu], sound: list[Gpu]) -> Iterator[Check]:
    """A check for each test on each GPU. Only the `sound` ones are tested."""
    with ExitStack() as claims:
        held = [gpu for gpu in sound if _claim(claims, str(gpu.uuid))]
        turns = in_turns([str(gpu.uuid) for gpu in held])
        records = [run_probe(options, {"CUDA_VISIBLE_DEVICES": ",".join(turn)}) for turn in turns]
    slices = [gpu for gpu in held if gpu.parent]
    # Before driver 470, CUDA gives a slice its card's UUID.
    for place, gpu in enumerate(slices, start=len(records) - len(slices)):
        named = tuple(replace(probed, uuid=gpu.uuid) for probed in records[place].gpus)
        records[place] = replace(records[place], gpus=named)
    for record in records:  # each computed once more first
        yield from (computation("compute", gpu) for gpu in record.gpus if gpu.status == "failed")
    found = {(check.id, check.gpu): check for check in deep_checks(records, options.deep)}
    for test in options.deep:
        for gpu in gpus:
            why = "it did not compute here, for the reason above"
            if gpu in sound:
                why = "CUDA no longer sees it" if gpu in held else "a gpulane job has taken it"
            left_out = skipped(f"deep.{test}", f"{gpu.name} was not tested: {why}", gpu=gpu.uuid)
            yield found.get((left_out.id, gpu.uuid), left_out)


def _claim(claims: ExitStack, uuid: str) -> bool:
    """Keep the local queue from giving the GPU to a job meanwhile. False if a job has it."""
    if uuid not in os.environ.get("GPULANE_GPU_UUIDS", ""):
        with suppress(OSError):  # where no lock can be made, no queue can run either
            descriptor = locks.open_lock(uuid)
            claims.callback(os.close, descriptor)
            return locks.claim(descriptor)
    return True

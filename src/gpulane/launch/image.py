"""Tells the kinds of image apart, and which runtimes take each."""

from __future__ import annotations

import os
from collections.abc import Iterable

from gpulane.job.model import Job

_SQUASHFS = (".sqsh", ".squashfs")  # as enroot writes an image
_PARTS = {"docker": "engine", "podman": "engine", "enroot": "enroot"}


def is_path(image: str) -> bool:
    """Whether the image is a file or a folder, and not a name in a registry."""
    return "://" not in image and (
        image.startswith(("/", "./", "../", "~")) or image.endswith((".sif", *_SQUASHFS))
    )


def needs_apptainer(image: str) -> bool:
    """Whether Docker and Podman can't run the image."""
    return is_path(image) or ("://" in image and not image.startswith("docker://"))


def for_apptainer(image: str) -> str:
    """The image as Apptainer takes it, with docker:// before a registry's name."""
    return image if is_path(image) or "://" in image else f"docker://{image}"


def anchored(reference: str, folder: str) -> str:
    """The reference, as an absolute path if from `folder` it names a file or an unpacked image.

    A registry's name in enroot's form, REGISTRY#IMAGE, is given as all runtimes take it.
    """
    if "://" in reference:
        return reference.replace("#", "/", 1) if reference.startswith("docker://") else reference
    path = os.path.normpath(os.path.join(folder, os.path.expanduser(reference)))
    is_here = is_path(reference) or os.path.isdir(os.path.join(path, "bin"))
    return path if is_here else reference.replace("#", "/", 1)


def usable_runtimes(job: Job, programs: Iterable[str]) -> list[str]:
    """Those of the programs that can run the job's image and that the job allows."""
    usable, reference = [], job.image or ""
    for program in programs:
        runtime = os.path.basename(program).replace("singularity", "apptainer")
        takes_image = runtime == "apptainer" or not needs_apptainer(reference)
        if runtime == "enroot" and is_path(reference):
            takes_image = True  # if it is a squashfs file, which only the node can tell
        if takes_image and job.runtime in (None, runtime):
            usable.append(program)
    return usable


def launcher_parts(job: Job, programs: Iterable[str]) -> list[str]:
    """The names of the files in launch/sh that run the job's image with one of these programs."""
    usable = usable_runtimes(job, programs)
    parts = [_PARTS.get(os.path.basename(program), "module") for program in usable]
    return list(dict.fromkeys(["container", *parts]))

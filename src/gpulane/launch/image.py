"""Tells the kinds of image apart, and which runtimes take each."""

from __future__ import annotations

import os
from collections.abc import Iterable

from gpulane.job.model import Job


def is_path(image: str) -> bool:
    """Whether the image is a file or a folder, and not a name in a registry."""
    return "://" not in image and (
        image.startswith(("/", "./", "../", "~")) or image.endswith(".sif")
    )


def needs_apptainer(image: str) -> bool:
    """Whether Docker and Podman can't run the image."""
    return is_path(image) or ("://" in image and not image.startswith("docker://"))


def for_apptainer(image: str) -> str:
    """The image as Apptainer takes it, with docker:// before a registry's name."""
    return image if is_path(image) or "://" in image else f"docker://{image}"


def anchored(reference: str, folder: str) -> str:
    """The reference, as an absolute path if from `folder` it names a file or an unpacked image."""
    if "://" in reference:
        return reference
    path = os.path.normpath(os.path.join(folder, os.path.expanduser(reference)))
    return path if is_path(reference) or os.path.isdir(os.path.join(path, "bin")) else reference


def usable_runtimes(job: Job, programs: Iterable[str]) -> list[str]:
    """Those of the programs that can run the job's image and that the job allows."""
    usable = []
    for program in programs:
        runtime = os.path.basename(program).replace("singularity", "apptainer")
        takes_image = runtime == "apptainer" or not needs_apptainer(job.image or "")
        takes_image = takes_image and runtime != "enroot"
        if takes_image and job.runtime in (None, runtime):
            usable.append(program)
    return usable


def launcher_parts(job: Job, programs: Iterable[str]) -> list[str]:
    """The names of the files in launch/sh that run the job's image with one of these programs."""
    return ["container"]

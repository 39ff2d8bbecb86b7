"""The settings of a Slurm target."""

from __future__ import annotations

from typing import Annotated

from gpulane.config.kinds import FLAG, TEXT, Key, choice, text
from gpulane.targets.settings import CARD_NAMES, BatchSettings, CardNames

# The ways to ask for GPUs. The first three are sbatch's options, and are tried in this order.
GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "exclusive", "none")


class SlurmSettings(BatchSettings, frozen=True, kw_only=True):
    partition: Annotated[
        str | None, Key(TEXT, "The partition; by default one that can run the job. '*' names none")
    ] = None
    account: Annotated[str | None, Key(TEXT, "The account to charge")] = None
    qos: Annotated[str | None, Key(TEXT, "The quality of service")] = None
    cluster: Annotated[
        str | None,
        Key(
            text(r"[\w.-]+(,[\w.-]+)*", "a cluster's name", "second"),
            "The cluster, where a login host serves several",
        ),
    ] = None
    gpu_option: Annotated[
        str | None,
        Key(choice(*GPU_OPTIONS), f"How the site wants GPUs asked for: {', '.join(GPU_OPTIONS)}"),
    ] = None
    share_gpus: Annotated[
        bool, Key(FLAG, "Ask for the site's shards or MPS for a job with gpus.share")
    ] = False
    cards: Annotated[
        CardNames,
        Key(CARD_NAMES, "What GRES types or nodes stand for, such as 'a100=A100-80GB, old*=V100'"),
    ] = CardNames()

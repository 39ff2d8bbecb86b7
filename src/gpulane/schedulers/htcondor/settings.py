"""The settings of an HTCondor target."""

from __future__ import annotations

from typing import Annotated

from gpulane.config.kinds import FLAG, TEXT, Key, parsed
from gpulane.schedulers.htcondor.run_time import TimeAttribute, parse_setting
from gpulane.targets.settings import BatchSettings


class HTCondorSettings(BatchSettings, frozen=True, kw_only=True):
    spool: Annotated[
        str | None,
        Key(TEXT, "The folder for jobs' files on the submit host (over SSH: ~/.gpulane)"),
    ] = None
    containers: Annotated[
        str | None,
        Key(TEXT, "Who starts images: htcondor or launcher (default: HTCondor where it can)"),
    ] = None
    time_attribute: Annotated[
        tuple[TimeAttribute, ...] | None,
        Key(
            parsed(parse_setting, "string"),
            "The site's attribute for run time: MaxRuntime, or 'Length: short=12h, long=7d' "
            "(default: a well-known one that the site's rules name)",
        ),
    ] = None
    streaming: Annotated[
        bool | None,
        Key(
            FLAG, "no to keep logs on the node until a job leaves it (default: as the site allows)"
        ),
    ] = None

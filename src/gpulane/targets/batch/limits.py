"""Advice for a job that would put more in the scheduler's queue than the site allows."""

from __future__ import annotations

from gpulane.launch.site import Run


def advice(run: Run, room: int) -> str:
    """`room` is how many scheduler jobs would be accepted now."""
    waiting = "until jobs in the queue have ended"
    if room < 1:
        return f"The queue has no room now. Wait {waiting}, or cancel some."
    if room >= run.units:
        return "The queue has room again, so try once more."
    if run.round > 1:
        return f"There is room for {room} of its {run.units} jobs. Wait {waiting}."
    pack = -(-run.count // room)
    return (
        f"Add --pack {pack}: with 'pack' each job runs that many tasks in turn, so the "
        f"{run.count} tasks need {-(-run.count // pack)} jobs, which there is room for."
    )

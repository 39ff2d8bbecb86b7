"""What `verify` knows of DIRAC. A worker belongs to its site's own batch system."""

from __future__ import annotations

from gpulane.diagnosis.contract import SchedulerChecks

CHECKS = SchedulerChecks(
    to_assign="Ask the site to give each pilot its own GPU, in CUDA_VISIBLE_DEVICES, and for jobs "
    "in containers in DIRAC_CUDA_VISIBLE_DEVICES too.",
    to_confine="Ask the site to confine devices in its batch system.",
    trial_memory_mib=None,
    site_setting="site",
)

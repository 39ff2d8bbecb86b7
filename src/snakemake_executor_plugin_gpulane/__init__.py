"""`snakemake --executor gpulane`. Snakemake finds this package by its name.

It imports the package at every start, so nothing here may load gpulane's client until it is used.
"""

from dataclasses import dataclass, field

from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

from snakemake_executor_plugin_gpulane.executor import WorkflowExecutor as Executor

__all__ = ["Executor", "ExecutorSettings", "common_settings"]


@dataclass
class ExecutorSettings(ExecutorSettingsBase):  # type: ignore[misc]
    on: str = field(
        default="",
        metadata={
            "metavar": "TARGET",
            "help": "Where jobs run, unless their rule has the resource gpulane_on. "
            "By default GPULANE_TARGET, or else this machine.",
        },
    )
    shared_files: bool = field(
        default=False,
        metadata={
            "help": "The target's nodes see this folder and this Python at the same paths, "
            "though gpulane can't tell, as over SSH or on HTCondor."
        },
    )


common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,  # gpulane carries them
    pass_envvar_declarations_to_cmd=False,  # they may be secrets, and go by `pass_env`
    auto_deploy_default_storage_provider=False,
)

"""Run GPU jobs on the machines you already have, and prove that they work.

Only the names here are public. They are imported on first use, which keeps the commands quick.
"""

from __future__ import annotations

TYPE_CHECKING = False  # importing typing for this would slow `gpulane --help`
if TYPE_CHECKING:
    from gpulane.checks.doctor.run import doctor as doctor
    from gpulane.checks.probe.record import DeepResult as DeepResult
    from gpulane.checks.probe.record import PcieLink as PcieLink
    from gpulane.checks.probe.record import PeerCopy as PeerCopy
    from gpulane.checks.probe.record import ProbedGpu as ProbedGpu
    from gpulane.checks.probe.record import Record as Record
    from gpulane.checks.probe.run import probe as probe
    from gpulane.checks.verify.run import verify as verify
    from gpulane.client.api import Client as Client
    from gpulane.client.checkout import Checkout as Checkout
    from gpulane.client.cluster.api import apply_cluster as apply_cluster
    from gpulane.client.cluster.api import cluster_history as cluster_history
    from gpulane.client.cluster.api import cluster_schema as cluster_schema
    from gpulane.client.cluster.api import init_cluster as init_cluster
    from gpulane.client.cluster.api import plan_cluster as plan_cluster
    from gpulane.client.cluster.api import render_cluster as render_cluster
    from gpulane.client.cluster.api import revert_cluster as revert_cluster
    from gpulane.client.cluster.nodes import drain_nodes as drain_nodes
    from gpulane.client.cluster.nodes import list_nodes as list_nodes
    from gpulane.client.cluster.nodes import return_nodes as return_nodes
    from gpulane.client.cluster.reports import ClusterHistory as ClusterHistory
    from gpulane.client.cluster.reports import ClusterPlan as ClusterPlan
    from gpulane.client.cluster.reports import ClusterStep as ClusterStep
    from gpulane.client.cluster.reports import PastApply as PastApply
    from gpulane.client.cluster.reports import Rendering as Rendering
    from gpulane.client.cluster.reports import SkippedHost as SkippedHost
    from gpulane.client.context import ClientClosed as ClientClosed
    from gpulane.client.editable import EditableJob as EditableJob
    from gpulane.client.executor.api import Executor as Executor
    from gpulane.client.executor.outcomes import RemoteError as RemoteError
    from gpulane.client.executor.outcomes import WorkerFailed as WorkerFailed
    from gpulane.client.files import build_image as build_image
    from gpulane.client.files import convert as convert
    from gpulane.client.files import read_gpu_report as read_gpu_report
    from gpulane.client.forwarding import Forwarding as Forwarding
    from gpulane.client.images import BuildFailed as BuildFailed
    from gpulane.client.reports import Conversion as Conversion
    from gpulane.client.reports import DryRun as DryRun
    from gpulane.client.reports import Explanation as Explanation
    from gpulane.client.reports import JobStatus as JobStatus
    from gpulane.client.reports import LogChunk as LogChunk
    from gpulane.client.reports import Shown as Shown
    from gpulane.client.reports import TargetInfo as TargetInfo
    from gpulane.client.reports import TaskFile as TaskFile
    from gpulane.client.reports import TimedOut as TimedOut
    from gpulane.client.results.rows import TaskResult as TaskResult
    from gpulane.client.usage.report import UsageReport as UsageReport
    from gpulane.client.usage.report import UsageRow as UsageRow
    from gpulane.client.usage.report import UsageSource as UsageSource
    from gpulane.cluster.changes import Consequence as Consequence
    from gpulane.cluster.changes import StepFailed as StepFailed
    from gpulane.cluster.nodes import CardStatus as CardStatus
    from gpulane.cluster.nodes import NodeStatus as NodeStatus
    from gpulane.diagnosis.report import Cell as Cell
    from gpulane.diagnosis.report import Check as Check
    from gpulane.diagnosis.report import Report as Report
    from gpulane.errors import BadInput as BadInput
    from gpulane.errors import GpulaneError as GpulaneError
    from gpulane.errors import Refused as Refused
    from gpulane.errors import StoreError as StoreError
    from gpulane.errors import Unreachable as Unreachable
    from gpulane.gpu.card import Gpu as Gpu
    from gpulane.gpu.card import Holder as Holder
    from gpulane.gpu.card import Host as Host
    from gpulane.gpu.drain import Drain as Drain
    from gpulane.job.reason import ReasonCode as ReasonCode
    from gpulane.job.schema import job_schema as job_schema
    from gpulane.job.task import Attempt as Attempt
    from gpulane.job.task import NodeShare as NodeShare
    from gpulane.job.task import Task as Task
    from gpulane.schedulers.kubernetes.deployments.api import Deployments as Deployments
    from gpulane.schedulers.kubernetes.deployments.reports import AppliedObject as AppliedObject
    from gpulane.schedulers.kubernetes.deployments.reports import Deployed as Deployed
    from gpulane.schedulers.kubernetes.deployments.reports import Deployment as Deployment
    from gpulane.schedulers.kubernetes.deployments.reports import (
        DeploymentDetails as DeploymentDetails,
    )
    from gpulane.schedulers.kubernetes.deployments.reports import DeploymentPod as DeploymentPod
    from gpulane.schedulers.kubernetes.deployments.reports import (
        DeploymentSettings as DeploymentSettings,
    )
    from gpulane.schedulers.kubernetes.deployments.reports import EditableObject as EditableObject
    from gpulane.schedulers.kubernetes.deployments.reports import GpuSighting as GpuSighting
    from gpulane.schedulers.kubernetes.deployments.reports import NoSuchObject as NoSuchObject
    from gpulane.schedulers.kubernetes.deployments.reports import NotAvailable as NotAvailable
    from gpulane.schedulers.kubernetes.deployments.reports import ObjectDetails as ObjectDetails
    from gpulane.schedulers.kubernetes.deployments.reports import PodContainer as PodContainer
    from gpulane.schedulers.kubernetes.deployments.reports import Replacement as Replacement
    from gpulane.schedulers.kubernetes.deployments.reports import Service as Service
    from gpulane.schedulers.kubernetes.deployments.reports import WouldReplace as WouldReplace

__version__ = "0.1.0"

_MODULES = {
    "checks.doctor.run": ("doctor",),
    "checks.probe.run": ("probe",),
    "checks.probe.record": ("DeepResult", "PcieLink", "PeerCopy", "ProbedGpu", "Record"),
    "diagnosis.report": ("Cell", "Check", "Report"),
    "checks.verify.run": ("verify",),
    "client.api": ("Client",),
    "client.checkout": ("Checkout",),
    "client.results.rows": ("TaskResult",),
    "client.cluster.api": (
        "apply_cluster",
        "cluster_history",
        "cluster_schema",
        "init_cluster",
        "plan_cluster",
        "render_cluster",
        "revert_cluster",
    ),
    "client.cluster.nodes": ("drain_nodes", "list_nodes", "return_nodes"),
    "cluster.nodes": ("CardStatus", "NodeStatus"),
    "client.cluster.reports": (
        "ClusterHistory",
        "ClusterPlan",
        "ClusterStep",
        "PastApply",
        "Rendering",
        "SkippedHost",
    ),
    "schedulers.kubernetes.deployments.api": ("Deployments",),
    "client.context": ("ClientClosed",),
    "client.editable": ("EditableJob",),
    "client.executor.api": ("Executor",),
    "client.executor.outcomes": ("RemoteError", "WorkerFailed"),
    "client.files": ("build_image", "convert", "read_gpu_report"),
    "client.forwarding": ("Forwarding",),
    "client.images": ("BuildFailed",),
    "client.reports": (
        "Conversion",
        "DryRun",
        "Explanation",
        "JobStatus",
        "LogChunk",
        "Shown",
        "TargetInfo",
        "TaskFile",
        "TimedOut",
    ),
    "client.usage.report": ("UsageRow", "UsageReport", "UsageSource"),
    "cluster.changes": ("Consequence", "StepFailed"),
    "errors": ("BadInput", "GpulaneError", "Refused", "StoreError", "Unreachable"),
    "gpu.card": ("Gpu", "Holder", "Host"),
    "gpu.drain": ("Drain",),
    "job.schema": ("job_schema",),
    "job.task": ("Attempt", "NodeShare", "Task"),
    "job.reason": ("ReasonCode",),
    "schedulers.kubernetes.deployments.reports": (
        "AppliedObject",
        "Deployed",
        "Deployment",
        "DeploymentDetails",
        "DeploymentPod",
        "DeploymentSettings",
        "EditableObject",
        "GpuSighting",
        "NoSuchObject",
        "NotAvailable",
        "ObjectDetails",
        "PodContainer",
        "Replacement",
        "Service",
        "WouldReplace",
    ),
}
__all__ = sorted(name for names in _MODULES.values() for name in names)

if not TYPE_CHECKING:

    def __getattr__(name):
        from importlib import import_module

        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"gpulane.{module}"), name)
        raise AttributeError(f"module 'gpulane' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]

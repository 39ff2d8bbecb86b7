"""DIRAC's configuration: what its configuration server holds, and each process's own file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

Section = dict[str, Any]

HOST = "login"
SITE = "GRID.SURF.nl"
CE = "ce.example.org"
VO = "testbed"
GROUP = "user"
ORGANISATION = "/O=Testbed"
DATABASE_USER = "dirac"
WMS = "WorkloadManagement"
PORTS = {
    "Configuration/Server": 9135,
    "ResourceStatus/ResourceStatus": 9160,
    f"{WMS}/JobManager": 9132,
    f"{WMS}/JobMonitoring": 9130,
    f"{WMS}/JobStateUpdate": 9136,
    f"{WMS}/Matcher": 9170,
    f"{WMS}/OptimizationMind": 9175,
    f"{WMS}/SandboxStore": 9196,
}
WMS_DATABASES = ("JobDB", "JobLoggingDB", "PilotAgentsDB", "SandboxMetadataDB", "TaskQueueDB")
GPU_TAGS = {"Tag": "gpu", "RequiredTag": "gpu"}


def url(service: str) -> str:
    return f"dips://{HOST}:{PORTS[service]}/{service}"


def render(options: Section) -> str:
    """Write DIRAC's format. A key may be a path, and sections of one name merge."""
    tree: Section = {}
    _insert(tree, options)
    return _lines(tree)


def _insert(tree: Section, options: Section) -> None:
    for path, value in options.items():
        name, _, rest = path.partition("/")
        if rest or isinstance(value, dict):
            _insert(tree.setdefault(name, {}), {rest: value} if rest else value)
        else:
            tree[name] = value


def _lines(tree: Section) -> str:
    return "".join(
        f"{name}\n{{\n{_lines(value)}}}\n" if isinstance(value, dict) else f"{name} = {value}\n"
        for name, value in tree.items()
    )


def client() -> Section:
    return {"DIRAC/Configuration/Servers": url("Configuration/Server")}


def user_interface(user: str) -> Section:
    return client() | {
        "Registry": _registry(user),  # dirac-proxy-info does not wait for the served one
        "LocalSite/DisableAccounting": True,  # or each download sleeps, for want of that service
    }


def server(folder: Path) -> Section:
    keys = {"CertFile": folder / f"{HOST}.crt", "KeyFile": folder / f"{HOST}.key"}
    return client() | {"DIRAC/Hostname": HOST, "DIRAC/Security": keys}


def configuration_server(folder: Path) -> Section:
    handler = "DIRAC/ConfigurationSystem/Service/ConfigurationHandler.py"
    return {
        **server(folder),
        **_service("Configuration/Server"),
        "DIRAC/Configuration": {"Master": "yes", "Name": VO},
        "Systems/Configuration/Services/Server/HandlerPath": handler,
    }


def served(folder: Path, user: str, gpu_tags: Section) -> Section:
    master = url("Configuration/Server")
    account = {"Host": "127.0.0.1", "User": DATABASE_USER, "Password": DATABASE_USER}
    options = {
        "DIRAC/VirtualOrganization": VO,
        "DIRAC/Configuration": {"Name": VO, "MasterServer": master, "Version": "2000-01-01"},
        "DiracX/DisabledVOs": VO,
        "Operations/Defaults/Pilot/CheckVersion": False,
        "Registry": _registry(user),
        f"Resources/Sites/GRID/{SITE}/CEs/{CE}/Queues": {"gpu": gpu_tags, "cpu": {}},
        "Resources/StorageElements/SandboxSE": _sandbox_storage(),
        "Systems/Databases": account,
        "Systems/NoSQLDatabases": account | {"Port": 9200, "SSL": False},  # nothing listens there
        "Systems/ResourceStatus/Databases/ResourceStatusDB/DBName": "ResourceStatusDB",
        f"Systems/{WMS}": _workload_management(folder),
        **client(),
    }
    for service in PORTS:
        options |= _service(service)
    return options


def _service(service: str) -> Section:
    system, name = service.split("/")
    settings = {"Port": PORTS[service], "Authorization/Default": "authenticated"}
    return {
        f"Systems/{system}/URLs/{name}": url(service),
        f"Systems/{system}/Services/{name}": settings,
    }


def _registry(user: str) -> Section:
    rights = "TrustedHost, CSAdministrator, JobAdministrator, Operator"
    return {
        "DefaultGroup": GROUP,
        f"Users/{user}/DN": f"{ORGANISATION}/CN={user}",
        f"Groups/{GROUP}": {"Users": user, "VO": VO, "Properties": "NormalUser"},
        f"VO/{VO}/VOAdmin": user,
        f"Hosts/{HOST}": {"DN": f"{ORGANISATION}/CN={HOST}", "Properties": rights},
    }


def _sandbox_storage() -> Section:
    store = f"{WMS}/SandboxStore"
    address = {"Protocol": "dips", "Host": HOST, "Port": PORTS[store], "Path": f"/{store}"}
    access = {"PluginName": "DIP", "Access": "remote"}
    return {"BackendType": "DISET", "AccessProtocol.1": address | access}


def _workload_management(folder: Path) -> Section:
    return {
        "Databases": {f"{name}/DBName": name for name in (*WMS_DATABASES, "JobParametersDB")},
        "Executors/Optimizers/Load": "JobPath, JobSanity, InputData, JobScheduling",
        "Services/JobManager/MaxParametricJobs": 100,  # as in DIRAC's own template
        "Services/SandboxStore": {
            "BasePath": folder / "sandboxes",
            "LocalSE": "SandboxSE",
            "Authorization/FileTransfer/Default": "authenticated",
        },
    }


def singularity(root: Path, shown: Sequence[Path], *, has_nv: bool) -> Section:
    """What a pilot's file gains for the Singularity element. Its containers see `shown`."""
    options = {"ContainerRoot": root, "ContainerBind": ",".join(map(str, shown))}
    if has_nv:
        options["ContainerOptions"] = "--nv"
    return {"LocalSite/LocalCE": "Singularity", "Resources/Computing/Singularity": options}


def pilot(queue: str, tags: Section, wrapper: Path) -> Section:
    """A pilot's file. It cuts each wait that has an option, and lets the agent outlive bad jobs."""
    forever = 10**9
    return client() | {
        "DIRAC/Security/UseServerCertificate": "no",
        "LocalSite": {
            "Site": SITE,
            "GridCE": CE,
            "CEQueue": queue,
            "LocalCE": "InProcess",
            "CPUTimeLeft": 10**7,
            "CPUNormalizationFactor": 10,
            "DisableAccounting": True,
        },
        "Resources/Computing/CEDefaults": {
            "VirtualOrganization": VO,
            "OwnerGroup": GROUP,
            "NumberOfProcessors": 8,
            "MaxRAM": 16384,
            **tags,
        },
        f"Systems/{WMS}/Agents/JobAgent": {
            "JobWrapperTemplate": wrapper,
            "PollingTime": 0,
            "SubmissionDelay": 0,
            "StopOnApplicationFailure": False,
            "StopAfterFailedMatches": forever,
            "StopAfterHostFailures": forever,
        },
        f"Systems/{WMS}/JobWrapper": {
            "PollingTime": 1,
            "CheckingTime": 2,  # A kill reaches a running job in the answer to this heartbeat.
            "MinCheckingTime": 2,
            "CheckCPUConsumedFlag": 0,
        },
    }

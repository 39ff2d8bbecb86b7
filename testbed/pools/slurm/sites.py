"""The kinds of Slurm site that --site offers, each as its differences from the plain pool."""

from dataclasses import dataclass

from testbed import modules
from testbed.batch import CPUS, MEMORY_MIB


@dataclass(frozen=True)
class Site:
    line: str = ""
    settings: str = ""
    """Lines for slurm.conf."""
    nodes: str = ""
    """slurm.conf's lines on nodes. Without them, these and gres.conf are gpulane's own."""
    gres: str = ""
    partitions: str = ""
    demands: tuple[str, ...] = ()
    """The rules of job_submit.lua that are in force."""
    refused_options: tuple[str, ...] = ()
    has_accounts: bool = False
    has_second_cluster: bool = False
    has_pyxis: bool = False
    confines: bool = False


def _nodes(**details: str) -> str:
    size = f"CPUs={CPUS} RealMemory={MEMORY_MIB}"
    lines = (f"NodeName={host} {size} {text}" for host, text in details.items())
    return "".join(f"{line.rstrip()}\n" for line in lines)


def _cards(**types: str) -> str:
    line = "NodeName={} Name=gpu Type={} File=/dev/nvidia[0-1]\n"
    return "".join(line.format(host, name) for host, name in types.items())


_GPUS = "GresTypes=gpu\n"
_BY_CARD = "PartitionName=t4 Nodes=gpu1 Default=YES\nPartitionName=a100 Nodes=gpu2\n"

PLAIN = Site()
BARE = Site(nodes=_nodes(gpu1="", gpu2=""))
SECOND_CLUSTER = Site(nodes=_GPUS + _nodes(gpu2="Gres=gpu:a100:2"), gres=_cards(gpu2="a100"))
SITES = {
    "typed-gpus": Site(
        "A GPU request must name a type. The partitions are t4, the default, and a100.",
        partitions=_BY_CARD,
        demands=("gpu_type",),
    ),
    "own-card-names": Site(
        "The GRES types are tesla and a100l, with features such as turing and 40gb.",
        nodes=_GPUS
        + _nodes(
            gpu1="Gres=gpu:tesla:2 Features=turing,16gb",
            gpu2="Gres=gpu:a100l:2 Features=ampere,40gb,nvlink",
        ),
        gres=_cards(gpu1="tesla", gpu2="a100l"),
    ),
    "no-gres-option": Site("--gres is refused, and --gpus is taken.", refused_options=("gres",)),
    "no-gres": Site(
        "There are no GRES, a job gets whole nodes, and --gres and --export are refused.",
        nodes=BARE.nodes,
        partitions="PartitionName=gpu Nodes=ALL Default=YES OverSubscribe=EXCLUSIVE\n",
        refused_options=("gres", "export"),
    ),
    "private": Site(
        "PrivateData hides everything, nodes and partitions too.",
        settings="PrivateData=accounts,events,jobs,nodes,partitions,reservations,usage,users\n",
    ),
    "two-clusters": Site(
        "The submit host's cluster has gpu1. Only --clusters=second reaches gpu2. Job ids collide.",
        nodes=_GPUS + _nodes(gpu1="Gres=gpu:t4:2"),
        gres=_cards(gpu1="t4"),
        has_accounts=True,
        has_second_cluster=True,
    ),
    "shared-gpus": Site(
        "Each card of gpu1 is also 100 mps, and each card of gpu2 is also 4 shards.",
        nodes="GresTypes=gpu,mps,shard\n"
        + _nodes(gpu1="Gres=gpu:t4:2,mps:200", gpu2="Gres=gpu:a100:2,shard:8"),
        gres=_cards(gpu1="t4", gpu2="a100")
        + "NodeName=gpu1 Name=mps Count=200\nNodeName=gpu2 Name=shard Count=8\n",
    ),
    modules.SITE: Site(modules.LINE),
    "pyxis": Site(
        "There is no Apptainer. Stand-ins for Pyxis and enroot serve --container-image.",
        has_pyxis=True,
    ),
    "strict": Site(
        "A job must name its account, time limit and GPU type. Devices are confined, Apptainer is "
        "a module, and TEST_SSH asks for a one-time code and starts tcsh with a banner.",
        partitions=_BY_CARD,
        demands=("account", "time_limit", "gpu_type"),
        has_accounts=True,
        confines=True,
    ),
}

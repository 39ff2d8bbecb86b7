"""Hold the source to the structure that docs/architecture.md describes, by its syntax tree."""

import ast
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src/gpulane"
LAYERS = [
    "cli",
    "web",
    "checks",
    "client",
    "schedulers",
    "diagnosis",
    "targets",
    "formats",
    "cluster",
    "probe",  # checks/probe, which a roll-out and an install run too
    "transport",
    "store",
    "launch",
    "job",
    "config",
    "gpu",
    "backoff",
    "charset",
    "drafts",
    "errors",
]
WORDS = {
    "slurm": "slurmd?|sbatch|squeue",
    "htcondor": "htcondor|condor",
    "gridengine": "gridengine|grid engine|sge",
    "kubernetes": "kubernetes|kubelet|kubectl|k8s",
    "dirac": "dirac",
    "pbs": "pbs|torque",
    "lsf": "lsf|bsub",
}
# Where a scheduler is named outside its folder, and why.
NAMED_ELSEWHERE = {
    # sbatch reads these schedulers' directives itself.
    "pbs": {"schedulers/slurm/format/options.py", "schedulers/slurm/format/write.py"},
    "lsf": {"schedulers/slurm/format/options.py", "schedulers/slurm/format/write.py"},
    # Deployments are a feature of Kubernetes alone, which the API and the front ends offer.
    "kubernetes": {
        *("__init__.py", "client/api.py", "cli/catalog.py"),
        *("cli/commands/deploy.py", "cli/commands/deployments.py"),
        *("web/console.py", "web/rendering.py", "web/templates/deployments.html"),
        *("web/pages/deployment.py", "web/pages/deployments.py", "web/pages/new_deployment.py"),
    },
}


def name_of(path):
    return path.relative_to(SOURCE).as_posix()


def package_of(path):
    return ["gpulane", *path.relative_to(SOURCE).parts[:-1]]


@cache
def modules():
    return {path: ast.parse(path.read_text()) for path in sorted(SOURCE.rglob("*.py"))}


def imported(tree, package):
    """The full name of all that a module imports, in any way and at any depth."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            module = ".".join([*base, *filter(None, [node.module])])
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield re.split(r"[{'\"]", ast.unparse(node.args[0]).lstrip("f'\""))[0]


def layer_of(parts):
    """The layer of a module, from the parts of its name after gpulane."""
    return "probe" if [*parts[:2]] == ["checks", "probe"] else parts[0].removesuffix(".py")


def upward(tree, package, layer):
    """What a module of this layer imports from above. The public names are above them all."""
    for name in imported(tree, package):
        top, _, rest = name.partition(".")
        other = layer_of(rest.split("."))
        if top != "gpulane" or other == "__version__" or layer in ("cli", "web", other):
            is_allowed = (layer, other) != ("web", "cli")
        else:
            is_allowed = other in LAYERS[LAYERS.index(layer) :]
        if not is_allowed:
            yield name


def code_words(tree):
    """Each name and text in the code. Comments and docstrings may give examples."""
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if id(node) not in docstrings or not isinstance(node, ast.Constant):
            for _, value in ast.iter_fields(node):
                if isinstance(value, str | bytes):
                    yield value if isinstance(value, str) else value.decode("latin-1")


def schedulers_in(text):
    """The schedulers that a text names, also as part of a name such as SlurmJob or _CONDOR_X."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", text).lower()
    return {name for name, words in WORDS.items() if re.search(rf"\b({words})\b", spaced)}


def texts():
    """Each file of the source with its text, as far as that is code."""
    for path in sorted(SOURCE.rglob("*")):
        if path.suffix == ".py":
            yield path, "\n".join(code_words(modules()[path]))
        elif path.suffix in (".sh", ".awk", ".html", ".js"):
            yield path, re.sub(r"(?m)(^|\s)#( .*|$)", "", path.read_text())


def test_every_package_has_a_layer():
    found = {layer_of(path.relative_to(SOURCE).parts) for path in modules()}
    assert found - {"__init__", "__main__"} == set(LAYERS)


def test_imports_go_down_the_layers():
    faults = [
        f"{name_of(path)} imports {name}"
        for path, tree in modules().items()
        if (layer := layer_of(path.relative_to(SOURCE).parts)) in LAYERS
        for name in upward(tree, package_of(path), layer)
    ]
    assert faults == []


@pytest.mark.parametrize(
    "line",
    [
        "from gpulane import Client",
        "import gpulane",
        "from ..cli import main",
        "from .. import client",
        "def later():\n    import gpulane.store.jobs",
        "import_module(f'gpulane.schedulers.{name}.read')",
    ],
)
def test_an_upward_import_is_found_however_it_is_written(line):
    assert list(upward(ast.parse(line), ["gpulane", "gpu"], "gpu"))


def test_every_scheduler_s_name_is_looked_for():
    folders = {path.parent.name for path in SOURCE.glob("schedulers/*/__init__.py")}
    assert folders - {"local"} == WORDS.keys()


def test_a_scheduler_is_named_only_in_its_own_folder():
    outside = defaultdict(set)
    for path, text in texts():
        for scheduler in schedulers_in(text):
            if not name_of(path).startswith(f"schedulers/{scheduler}/"):
                outside[scheduler].add(name_of(path))
    assert outside == NAMED_ELSEWHERE


@pytest.mark.parametrize(
    "line", ["x == 'slurm'", "class SlurmJob: ...", "f'{x} $SLURM_JOB_ID'", "from a import slurm"]
)
def test_a_scheduler_s_name_is_found_however_it_is_written(line):
    assert schedulers_in("\n".join(code_words(ast.parse(line)))) == {"slurm"}


def test_the_launcher_s_private_names_stay_in_the_launcher():
    users = [name_of(path) for path, text in texts() if "_gl_" in text]
    outside = [name for name in users if not name.startswith("launch/")]
    assert outside == ["job/keys.py"]  # which keeps a job's own variables from the prefix


def test_no_two_classes_have_one_name():
    homes = defaultdict(list)
    for path, tree in modules().items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(name_of(path))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}

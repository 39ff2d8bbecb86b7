"""What the launcher tells a container runtime, as seen by scripts that take the runtime's place."""

import json
import random
import re
import sys

import pytest

from gpulane.gpu.card import GpuRequest
from gpulane.job.model import Mount
from gpulane.launch import image

NONE = GpuRequest(count=0)
# Notes its calls. `start` prints the mounts, and runs the command as enroot would, but outside.
ENROOT = """
echo "$*" >>"${0%/*}/calls"
[ "$1" = start ] || exit 0
(. "$4"; mounts) >"${0%/*}/fstab"
rc=$6
shift 7
exec env -i /bin/sh "$rc" "$@"
"""


def install(node, name, script):
    (folder := node.root / "runtimes").mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    node.env |= {"PATH": f"{folder}:{node.env['PATH']}", "TMPDIR": str(node.root)}
    return folder


def test_any_text_reaches_enroot_s_container_as_it_is(node):
    chance, signs = random.Random(14), [*"ab .,:#*'\"`$\\\n\t%é", "$(id)", "\\040"]
    texts = ["".join(chance.choices(signs, k=chance.randrange(9))) for _ in range(30)]
    env = {f"V{number}": text for number, text in enumerate(texts)}
    mounts = tuple(Mount(source="/", destination=f"/{text}") for text in texts[:12])
    folder = install(node, "enroot", ENROOT)
    show = (sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))")
    site = {"runtimes": ("enroot",)}
    unit = node.unit(show, site, image="x", gpus=NONE, env=env, mounts=mounts)
    assert unit.run() == 0
    assert env.items() <= json.loads(unit.output()).items()
    fields = [line.split()[1] for line in (folder / "fstab").read_text().splitlines()[1:]]
    read = [re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), field) for field in fields]
    assert read == [mount.destination for mount in mounts]
    assert not list(node.root.glob("gpulane-*"))


@pytest.mark.parametrize("node", ["dash"], indirect=True)
@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("ubuntu", "ubuntu"),
        ("docker.io/pytorch/pytorch:2.5", "pytorch/pytorch:2.5"),
        ("nvcr.io#nvidia/pytorch:24.08-py3", "nvcr.io#nvidia/pytorch:24.08-py3"),
        ("docker://host:5000/a/b:1@sha256:f0", "host:5000#a/b:sha256:f0"),
        ("localhost/a@sha256:f0", "localhost#a:sha256:f0"),
    ],
)
def test_an_image_is_named_as_every_enroot_takes_it(node, reference, expected):
    folder = install(node, "enroot", ENROOT)
    reference = image.anchored(reference, str(node.root))
    assert node.unit("true", {"runtimes": ("enroot",)}, image=reference, gpus=NONE).run() == 0
    assert f" docker://{expected}\n" in (folder / "calls").read_text()


@pytest.mark.parametrize(
    ("visible", "gpus", "inside"),
    [("1", '"device=GPU-b"', "0"), (None, '"device=GPU-a,GPU-b"', "0,1"), ("", None, "")],
)
def test_docker_gets_by_uuid_the_cards_that_the_scheduler_left_visible(node, visible, gpus, inside):
    install(node, "nvidia-smi", "echo '0, GPU-a'; echo '1, GPU-b'")
    shown = 'printf "%s\\n" "$CUDA_VISIBLE_DEVICES" "$@"'
    install(node, "docker", f'[ "$1" = run ] || exec echo "27.0 []"; {shown}')
    unit = node.unit("true", {"runtimes": ("docker",)}, image="x", gpus=NONE, hand_over=False)
    assert unit.run(**({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})) == 0
    seen, *words = unit.output().split("\n")
    assert (seen, words[words.index("--gpus") + 1] if "--gpus" in words else None) == (inside, gpus)


@pytest.mark.parametrize(("works", "expected"), [(1, "podman\n"), (125, "module\n")])
def test_a_module_is_loaded_only_if_no_runtime_on_path_works(node, works, expected):
    folder = install(node, "podman", f'[ "$1" = run ] || exit {works}; echo podman')
    (folder / "apps").mkdir()
    (folder / "apps/singularity").write_text(
        '#!/bin/sh\n[ "$1" = exec ] && echo --no-eval; echo $BY'
    )
    (folder / "apps/singularity").chmod(0o755)
    (folder / "init").mkdir()
    (folder / "init/bash").write_text(f"""
        touch {folder}/asked
        module() {{ case $1 in
            -t) echo 'singularity/4.1(default)' >&2 ;;
            load) export PATH={folder}/apps:$PATH BY=module ;;
        esac; }}
    """)
    site = {"runtimes": (str(folder / "apptainer"), "podman")}
    unit = node.unit("true", site, image="x", gpus=NONE)
    assert unit.run(MODULESHOME=str(folder)) == 0
    assert (unit.output(), (folder / "asked").exists()) == (expected, works != 1)

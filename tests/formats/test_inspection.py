"""The container that a script starts, where its options or its command come from variables."""

import pytest

from tests.formats.reading import adapted, sbatch, warned

BRANCHES = 'if [ -e /dev/nvidia0 ]; then nv="--nv"; else nv=""; fi\n'


@pytest.mark.parametrize(
    ("body", "image", "lacks"),
    [
        ('test -c /x && gpu="--nv"\nsingularity exec $gpu -o l.img:ro x.sif w', "x.sif", None),
        (BRANCHES + "apptainer exec $nv /images/folder python w", "/images/folder", None),
        ("apptainer exec $FROM_OUTSIDE --bind /a /images/folder w", "/images/folder", None),
        ("apptainer exec $A $B -B $C x.sif w", "x.sif", None),
        ("apptainer exec ${USE_GPU:+--nv} folder w", "folder", None),
        ("apptainer exec $(gpu_flag) folder w", "folder", None),
        ("apptainer exec $GPU_FLAGS $IMAGE python w", "$IMAGE", None),
        ("apptainer $VERBOSITY exec --nv x.sif w", "x.sif", None),
        ('o=(--nv\n  --bind "/a b")\napptainer exec "${o[@]}" folder w', "folder", None),
        ('o="--nv"\no="$o -B /a"\no+=" -e"\napptainer exec $o folder w', "folder", None),
        ('o=${o:---nv}\napptainer exec $o folder w', "folder", None),
        ('RUN="singularity exec --nv"\nI=x.sif\nsrun $RUN $I w', "x.sif", None),
        ('S=/opt/bin/apptainer; o=--nv; RUN="$S exec $o x.sif"\n$RUN w', "x.sif", None),
        ('binds="--bind /a"\napptainer exec $binds x.sif w', "x.sif", "--nv"),
        ("apptainer exec --bind $DATA x.sif w", "x.sif", "--nv"),
        ("apptainer exec -eB /a x.sif w", "x.sif", "--nv"),
        ("apptainer exec --nv $X python convert.py --to y.sif", "$X", None),
        ("apptainer exec --nv $IMAGE $TOOL --in y.sif", "$IMAGE", None),
        ("apptainer run --nv $IMAGE --epochs 3 data", "$IMAGE", None),
        ("I=/c/folder\napptainer run --nv $I --epochs 3 data", "/c/folder", None),
        ('g="--gpus all"\ndocker run --rm $g lab/x w', "lab/x", None),
        ("docker run $EXTRA --rm lab/x:1 w", "lab/x:1", None),
        ("docker run $EXTRA lab/x:1 w", "lab/x:1", None),
        ('v="-v /a:/a"\npodman run $v lab/x w', "lab/x", "--device"),
        ("p='--container-image=lab/x:1'\nsrun $p w", "lab/x:1", None),
    ],
)  # fmt: skip
def test_a_variable_that_holds_options_is_not_the_image(body, image, lacks):
    described = sbatch("-G 1", body=body)
    assert described.job.image == image
    assert warned(described, f"without {lacks}") if lacks else not described.warnings


def test_the_whole_call_goes_where_the_scheduler_starts_the_image():
    body = "nv=--nv\napptainer exec $nv docker://lab/x:1 ./work"
    job = adapted(sbatch("-G 1", body=body), "kubernetes").job
    assert job.image == "docker://lab/x:1" and job.command.splitlines()[-1] == "./work"

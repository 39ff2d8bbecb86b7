"""sbatch scripts whose output is the same under Slurm's srun and under its stand-in.

Each case is a line of a script and what it prints. `r` runs srun, sorts what the ranks print and
adds any exit code. `g` does so with a command that prints the rank, their number and its GPUs.
"""

PREAMBLE = r"""
r() {
  srun "$@" 2>/dev/null >printed; code=$?
  { LC_ALL=C sort printed; [ $code = 0 ] || echo "exit $code"; } | paste -sd ' '
}
g() { r "$@" sh -c 'echo "$SLURM_PROCID/$SLURM_NTASKS:$CUDA_VISIBLE_DEVICES"'; }
v() { for name; do printenv "SLURM_$name" || echo -; done | paste -sd ' '; }
show() { grep -r . "$@" | LC_ALL=C sort | paste -sd ' '; }
mkdir "case$CASE" && cd "case$CASE"
"""
BOTH, OWN = "0/2:0,1 1/2:0,1", "0/2:0 1/2:1"
# Each step waits until the other has begun, so they surely run side by side.
_MEET = "sh -c 'echo $CUDA_VISIBLE_DEVICES >>met; until [ $(wc -l <met) = 2 ]; do sleep 0.1; done'"
_ALONE = "sh -c 'mkdir held && sleep 0.2 && rmdir held && echo alone'"

CORPUS = {
    "--nodes=1 --ntasks-per-node=2 --gres=gpu:2 --cpus-per-task=2 -J fit": [
        ("v NTASKS NPROCS NTASKS_PER_NODE TASKS_PER_NODE NNODES JOB_NUM_NODES", "2 2 2 2 1 1"),
        ("v CPUS_PER_TASK CPUS_ON_NODE GPUS_ON_NODE JOB_GPUS PROCID STEP_ID", "2 4 2 0,1 0 -"),
        ("r printenv SLURM_STEP_ID SLURM_LOCALID", "0 0 0 1"),
        ("r printenv SLURM_STEP_ID SLURM_GTIDS SLURM_NTASKS_PER_NODE", "0,1 0,1 1 1 2 2"),
        ("r -n1 printenv SLURM_STEP_NUM_TASKS SLURM_TASKS_PER_NODE SLURM_NPROCS", "1 1 1"),
        ("r -n1 sh -c 'echo $((SLURM_TASK_PID - $$)) ${SLURM_STEP_NODELIST#$(uname -n)}'", "0"),
        ("r -n1 -E printenv SLURM_NTASKS", "2"),
        ("g", BOTH),
        ("g --ntasks-per-node=1", BOTH),
        ("g --gpus-per-task 1", OWN),
        ("g --gpu-bind=single:1", OWN),
        ("g --gpu-bind verbose,single:2", "0/2:0 1/2:0"),
        ("g --gpu-bind=closest", BOTH),
        ("g --gpu-bind=map_gpu:1,0", "0/2:1 1/2:0"),
        ("g --gpu-bind=mask_gpu:0x3,0x2", "0/2:0,1 1/2:1"),
        ("g --gpu-bind=per_task:1", OWN),
        ("g --gres=none", "0/2: 1/2:"),
        ("g --gres gpu:1", "0/2:0 1/2:0"),
        ("g -G1", "0/2:0 1/2:0"),
        ("g --gres=gpu:3", "exit 1"),
        ("g --gpus-per-task=2", "exit 1"),
        ("g -N2", "exit 1"),
    ],
    "--ntasks=2 --gpus-per-task=1": [
        ("g", OWN),
        ("g -n1", "0/1:0"),
        (f"for _ in 1 2; do srun -n1 --exact --mem=50M {_MEET} & done; wait; show -h met", "0 1"),
        (f"{{ for _ in 1 2; do srun -n2 bash -c '[ $SLURM_PROCID = 1 ] || \"$@\"' - {_ALONE} &"
         " done; wait; } 2>/dev/null | xargs", "alone alone"),
    ],
    "--gpus=2 --cpus-per-task=2": [
        ("v NTASKS NTASKS_PER_NODE TASKS_PER_NODE GPUS", "- - 1 2"),
        ("g", "0/1:0,1"),
        ("g --ntasks-per-node=2 -c1", BOTH),
        ("g --gpus-per-node=1", "0/1:0"),
        (f"for _ in 1 2; do srun -n1 -c1 --mem=50M --exclusive --gpus 1 {_MEET} & done; wait;"
         " show -h met", "0 1"),
        (f"rm met; for _ in 1 2; do srun --overlap {_MEET} & done; wait; show -h met", "0,1 0,1"),
    ],
    "--gpus=2 --ntasks-per-gpu=2": [("g", "0/4:0 1/4:0 2/4:1 3/4:1")],
    "--gpus-per-node=2 --ntasks=4 --gpu-bind=single:2": [
        ("g", "0/4:0 1/4:0 2/4:1 3/4:1"),
        ("g '--gpu-bind=map_gpu:0*3,1'", "0/4:0 1/4:0 2/4:0 3/4:1"),
    ],
    "--ntasks=2 -J forms": [
        ("r --jobid $SLURM_JOB_ID --ntasks 1 echo a", "a"),
        ("r -lun1 echo a", "0: a"),
        ("r -uln 1 -- echo -n -l", "0: -l"),
        ("r --lab --unbuf --kill --job-n other -n1 printenv SLURM_JOB_NAME", "0: other"),
        ("r -K -k -Q -I60 -n1 --exclusive --propagate echo a", "a"),
        ("r -K1 -W 60 -t 5 -m block --cpu_bind none --mpi none --comment 'a b' echo a", "a a"),
        ("r --mem-per-cpu 10M --threads-per-core 1 --signal USR1@60 -N1-1 -n1 echo a", "a"),
        ("r --bogus true; r --n 1 true; r -n; r --label=1 true; r -Y true",
         "\n".join(["exit 255"] * 5)),
        ("r; r -n0 true; r -n two true", "exit 1\nexit 1\nexit 1"),
        ("r nosuch; touch plain; r ./plain", "exit 2\nexit 13"),
        ("printf '#!/bin/sh\\necho here' >own; chmod +x own; r -n1 own", "here"),
        ("r sh -c 'exit $((SLURM_PROCID + 3))'", "exit 4"),
        ("r -K sh -c '[ $SLURM_PROCID = 1 ] || exec sleep 600; sleep 0.5; exit 3'", "exit 143"),
        ("work() { echo worked; }; export -f work; r bash -c work", "worked worked"),
        ("printf '0 echo a%%t\\n1 echo b%%o\\n' >m; r --multi-prog m more", "a0 more b0 more"),
        ("echo \"* echo 'a  %t' %t\" >m; r -n1 --multi-prog m", "a  %t 0"),
    ],
    "--ntasks=2 -J files": [
        ("echo a | r cat; echo b >in; r cat <in; r -i in cat", "a a\nb b\nb b"),
        ("echo a | r -i0 cat; echo a | r -i none cat", "a\n"),
        ("r -l sh -c 'echo a; echo b >&2'", "0: a 1: a"),
        ("r -o 1 printenv SLURM_PROCID; r -o none echo a", "1\n"),
        ("srun -o f-%x-%3t-%n-%%-%q echo a; show f-*", "f-files-000-0-%-%q:a f-files-001-0-%-%q:a"),
        ("srun -o s%j.%s echo a; cat s$SLURM_JOB_ID.9 | xargs", "a a"),
        ("srun -l -o one sh -c 'echo a; echo b >&2'; show -h one", "0: a 0: b 1: a 1: b"),
        ("r -e one sh -c 'echo a; echo b >&2'; show -h one", "a a\nb b"),
        ("srun -n1 --open-mode append -o one echo c; show -h one", "b b c"),
        ("mkdir d; srun -D d -o top echo a; srun --chdir d -o r%t ls -d ../d; show top d",
         "d/r0:../d d/r1:../d top:a top:a"),
        ("printf '#!/bin/sh\\necho export P=$SLURM_PROCID' >p; chmod +x p;"
         ' r --task-prolog "$PWD/p" printenv P', "0 1"),
        ("export A=1 B=2; r -n1 --export=ALL,C=3 /bin/sh -c 'echo $A$B$C'", "123"),
        ("r -n1 --export A,C=4 /bin/sh -c 'echo $A$B$C $SLURM_PROCID'", "14 0"),
        ("r -n1 --export=NONE /bin/sh -c 'echo $A$B$C $SLURM_PROCID'", "0"),
    ],
}  # fmt: skip


def script(directives):
    """The script of one entry of the corpus."""
    number = list(CORPUS).index(directives)
    lines = (f"echo '# {place}'; {line}" for place, (line, _) in enumerate(CORPUS[directives]))
    head = f"#!/bin/bash\n#SBATCH --mem=200M {directives}\nCASE={number}"
    return "\n".join([head, PREAMBLE, *lines, ""])


def results(directives, output):
    """Each case's line, with what it printed."""
    printed = [part.partition("\n")[2].removesuffix("\n") for part in output.split("# ")[1:]]
    return [(line, text) for (line, _), text in zip(CORPUS[directives], printed, strict=False)]

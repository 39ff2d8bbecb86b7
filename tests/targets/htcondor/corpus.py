"""Small submit files, and the files that each finds in its folder."""

# Prints what a job sees, without what differs from one run or machine to the next.
PROBE = r"""#!/bin/sh
echo "started by $(cat /proc/$PPID/comm) as ${0##*/}"
for word do echo "argument <$word>"; done
# A claim may have been made for a job that asked for more, so amounts are held against the slot's.
[ "$CUDA_VISIBLE_DEVICES" = "${_CONDOR_AssignedGPUs:-10000}" ] || echo "sees $CUDA_VISIBLE_DEVICES"
env | grep -vE '^(_CONDOR_(ANCESTOR|SLOT|Assigned)|OLDPWD|SHLVL|_=)' | sort |
    sed -E "s|$_CONDOR_SCRATCH_DIR|SCRATCH|g; /THREAD|CORES|PROCS|COUNT|ITERATION|DEVICE/s/=.*//"
echo "files: $(find . ! -name '.*' ! -name '_condor_*' | sort | xargs)"
grep SigIgn /proc/self/status; umask
echo "input: $(cat)"
echo complaint >&2
mkdir -p made/deep; echo "$*" | tee result "result.$1" made/deep/inner >.hidden
"""
FILES = {
    "probe.sh": PROBE,
    "other.sh": PROBE + "exit 3\n",
    "crash.sh": "#!/bin/sh\necho dying; kill -s SEGV $$\n",
    "steps.sh": "#!/bin/sh\necho step >>state; [ $(wc -l <state) = 2 ] || exit 85\n",
    "common.inc": 'request_cpus = 2\n+Team = "vision"\n',
    "items.txt": "a, 1\n\n# not a comment\nb, two words\n",
    "in.txt": "typed in\n",
    "data/x.dat": "x\n",
    "data/y.dat": "y\n",
    "run0/in.txt": "zero\n",
    "run1/in.txt": "one\n",
    "logs/.keep": "",
}
_USUAL = "executable = probe.sh\noutput = out.$(Process)\nerror = err.$(Process)\n"
_BODIES = {
    "no-requests": "queue",
    "two-gpus": "request_GPUs = 2\nrequest_memory = 1.5G\nrequest_disk = 20M\nlog = job.log\nqueue",
    "limits": "request_gpus = 1\ngpus_minimum_memory = 30GB\ngpus_minimum_capability = 8.0\nqueue",
    "constraints": """\
request_gpus = 1
require_gpus = regexp("tesla", DeviceName, "i") && Capability<8
requirements = (Machine != "nowhere")&&TotalGPUs > 0
rank = Memory
queue""",
    "expressions": """\
request_gpus = ifThenElse(ProcId == 0, 1, 0)
request_memory = ifThenElse(MemoryUsage =!= undefined, MemoryUsage * 2, 300)
RequestCpus = 1 + 1
max_retries = 1 + 1
queue 2""",
    "as-attribute": "+RequestGPUs = 1\nrequirements = GPUs >= 1\nqueue",
    "attributes": """\
+ProjectName = "a \\"b\\" c"
MY.Flag = true
+JobFlavour = "workday"
accounting_group = lab
priority = 5
batch_name = my batch
allowed_execute_duration = 900
periodic_remove = NumJobStarts > 5
kill_sig = SIGINT
job_max_vacate_time = 7
include : common.inc
queue""",
    "unlike-jobs": """\
request_gpus = $(n)
request_memory = $(n) * 100 + 100
+Size = $(n)
arguments = $(n)
transfer_output_files = result.$(n)
queue n in (0 1 2)""",
    "two-programs": "queue\nexecutable = other.sh\noutput = second.$(Process)\nerror = e2\nqueue",
    "words": """\
arguments = "one 'two  three' ""four"" $(DOLLAR)(x) $$(OpSys) {{task}}"
environment = "A='x y' GPULANE_JOB=mine HOME=/nowhere"
getenv = CORPUS_*
input = in.txt
queue""",
    "old-syntax": 'arguments = a \\"b\\" c\nenvironment = A=1;B=two words\ngetenv = true\nqueue',
    "transfers": """\
should_transfer_files = YES
transfer_input_files = data/, run0, in.txt
transfer_output_files = result, made/deep/, .hidden
transfer_output_remaps = "result = logs/renamed; .hidden = ../$(Folder).outside"
Folder = transfers
queue""",
    "relative-paths": """\
preserve_relative_paths = true
transfer_input_files = data/x.dat
transfer_output_files = made/deep/inner
queue""",
    "folder-each": "initialdir = run$(Process)\ninput = in.txt\nlog = each.log\nqueue 2",
    "items": """\
arguments = $(Row) $(Step) $(name) $(rest)
transfer_output_files = result.$(Row)
queue name, rest from items.txt""",
    "matching": """\
arguments = $Fn(file)
transfer_input_files = $(file)
transfer_output_files = result.$Fn(file)
queue file matching data/*.dat""",
    "streamed": "stream_output = true\nstream_error = true\noutput = logs/o\nqueue",
    "one-file": "error = out.$(Process)\nqueue",
    "paced": "max_materialize = 1\narguments = same\nqueue 2",
    "crash": "executable = crash.sh\nqueue",
    "retried": "executable = other.sh\nmax_retries = 1\nqueue",
    "checkpoints": """\
executable = steps.sh
checkpoint_exit_code = 85
transfer_output_files = state
should_transfer_files = YES
queue""",
    "image": "container_image = $ENV(TEST_IMAGE)\nrequest_gpus = 1\nexecutable = crash.sh\nqueue",
}
CORPUS = {name: f"{_USUAL}{body}\n" for name, body in _BODIES.items()} | {
    "no-streams": "executable = /bin/sh\ntransfer_executable = false\n"
    "arguments = \"-c 'echo thrown away; echo kept >made'\"\nqueue\n",
    "local-universe": "universe = local\nexecutable = /bin/uname\noutput = o\nqueue\n",
}

"""A JDL file does through gpulane what it does through dirac-wms-job-submit, on real services."""

import ast
import io
import re
import tarfile

import pytest

from tests.harness import until
from tests.targets.batch.pools import native

pytestmark = pytest.mark.pool("dirac")
# What the launcher takes the place of, and the label.
FOR_TRACKING = {"Executable", "Arguments", "InputSandbox", "OutputSandbox", "StdOutput", "StdError"}
FOR_TRACKING |= {"GpulaneJob", "JobID"}
OF_PARAMETERS = re.compile(r"Parameter.*")  # gpulane numbers the jobs, and fills in their values
PROBE = """\
#!/bin/sh
for word do echo "argument <$word>"; done | sed "s/<$JOBID>/<its own id>/"
env | grep -E '^(CUDA_|NVIDIA_|DIRAC_[JPW]|DIRACSITE|MODE|WORDS)' |
    sed 's/DEVICES=[01]$/DEVICES=N/' | sort
ls -d in.txt data/* packed/* 2>/dev/null
echo complaint >&2; echo "$1" >result.txt
"""
_USUAL = 'Executable = "probe.sh";\nInputSandbox = {"probe.sh"};\n'
_USUAL += 'OutputSandbox = {"std.out", "std.err", "result.txt"};\n'
CORPUS = {
    "nothing": "",
    "gpu": """\
JobName = "my run (2)"; JobGroup = "thesis"; JobType = "User"; Priority = 3;
Tags = {"gpu"}; CPUTime = 600; Site = "GRID.SURF.nl"; BannedSites = {"LCG.Other.org"};
MinRAM = 1000; MaxRAM = 4000; StopSigNumber = 10;
Arguments = "one 'two  three' $HOME_IS_UNSET %j";""",
    "processors": """\
Tag = "gpu"; MinNumberOfProcessors = 2; MaxNumberOfProcessors = 4;
ExecutionEnvironment = {"MODE=fast", "WORDS=a%20b", "CUDA_VISIBLE_DEVICES=1%2C0"};""",
    "files": """\
Tags = "2Processors"; Executable = "packed/run.sh"; StdOutput = "said"; Note = two words;
InputSandbox = {"inputs/in.txt", "inputs/data", "bundle.tar.gz"};
OutputSandbox = {"said", "*.txt"};""",
    "parameters": """\
Parameters = {"a", "b"}; Arguments = "%s %n"; JobName = "scan_%s"; Tags = {"gpu"};
ExecutionEnvironment = {"MODE=%s"};""",
}


def lay_out(user, folder, text):
    user.write(f"{folder}/job.jdl", f"[\n{_USUAL}{text}\n]\n")
    user.write(f"{folder}/probe.sh", PROBE)
    for name in ("in.txt", "data/x"):
        user.write(f"{folder}/inputs/{name}", "x\n")
    with tarfile.open(user.folder / folder / "bundle.tar.gz", "w:gz") as archive:
        member = tarfile.TarInfo("packed/run.sh")
        member.size = len(PROBE)
        archive.addfile(member, io.BytesIO(PROBE.encode()))
    return user.folder / folder


def stored(user, ids):
    """Each job's JDL as the server keeps it once the job has run."""
    said = native(user, "dirac-wms-job-get-jdl", *ids)
    return {ad["JobID"]: ad for ad in map(ast.literal_eval, re.split(r"(?m)^(?=\{)", said)[1:])}


def test_a_corpus_is_stored_and_run_as_with_dirac_s_own_command(user):
    def sending(side, *command):
        folders = {name: lay_out(user, f"{side}/{name}", text) for name, text in CORPUS.items()}
        return {name: user.popen([*command, "job.jdl"], cwd=at) for name, at in folders.items()}

    plainly, through = (
        sending("plain", "dirac-wms-job-submit"),
        sending("lane", "gpulane", "submit"),
    )
    plain = {name: re.findall(r"\d+", sender.communicate()[0]) for name, sender in plainly.items()}
    jobs = {name: sender.communicate()[0].strip() for name, sender in through.items()}
    user.gpulane("wait", *jobs.values())
    lane = {name: user.status(job)["native_id"].split(",") for name, job in jobs.items()}
    ids = [id for each in plain.values() for id in each]
    until(lambda: native(user, "dirac-wms-job-status", *ids).count("Status=Done") == len(ids))
    native(user, "dirac-wms-job-get-output", "-D", "got", *ids)
    ads = stored(user, [*ids, *(id for each in lane.values() for id in each)])
    for name, job in jobs.items():
        for task, (theirs, ours) in enumerate(zip(plain[name], lane[name], strict=True)):
            keys = (ads[theirs].keys() | ads[ours].keys()) - FOR_TRACKING
            keys -= {*filter(OF_PARAMETERS.fullmatch, keys), *({"JobGroup"} - ads[theirs].keys())}
            assert {k: ads[ours].get(k) for k in keys} == {k: ads[theirs].get(k) for k in keys}
            place = f"lane/{name}/gpulane-out/{job}/{task}" if lane[name][1:] else f"lane/{name}"
            files = {
                path.name: path.read_text() for path in (user.folder / "got" / theirs).iterdir()
            }
            files.pop("in.txt", None)  # an input that is unchanged is never an output
            assert len(files) >= 2
            assert {file: user.read(f"{place}/{file}") for file in files} == files, name


def test_the_other_jobs_of_a_user_s_own_group_are_left_alone(user):
    waiting = '[\nExecutable = "/bin/true"; JobGroup = "shared"; Tags = {"nowhere"};\n]\n'
    user.write("job.jdl", waiting)
    [other] = re.findall(r"\d+", native(user, "dirac-wms-job-submit", "job.jdl"))
    until(lambda: "Status=Waiting" in native(user, "dirac-wms-job-status", other), "the optimizer")
    real = native(user, "sh", "-c", "command -v dirac-wms-job-submit").strip()
    user.write(
        "bin/dirac-wms-job-submit", f'#!/bin/sh\n{real} "$@" >/dev/null\necho timed out\n', 0o755
    )
    user.gpulane("submit", "job.jdl", code=3, env={"PATH": f"{user.folder}/bin:{user.env['PATH']}"})
    [(job, own)] = [(each["id"], each["native_id"]) for each in user.json("status")]
    assert int(own) == int(other) + 1
    user.gpulane("cancel", job)
    states = native(user, "dirac-wms-job-status", other, own)
    assert re.findall(r" Status=(\w+)", states) == ["Waiting", "Killed"]
    native(user, "dirac-wms-job-kill", other)

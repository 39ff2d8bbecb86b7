"""Hand-made Grid Engine sites, into which one real pool is reshaped in turn."""

import json
import sys
from pathlib import Path
from tempfile import mkdtemp

import pytest

import testbed
from testbed.pools.gridengine import PROGRAMS, STARTER
from tests.harness import User, until
from tests.release import released

pytestmark = pytest.mark.testbed
# Debian's qconf is a wrapper that takes longer than the program.
PRELUDE = f"""set -e; export SGE_SINGLE_LINE=1 PATH={PROGRAMS}:$PATH; t=$(mktemp)
complexes() {{ {{ qconf -sc; printf '%s\\n' "$@"; }} >$t; qconf -Mc $t; }}
group() {{ printf 'group_name %s\\nhostlist %s\\n' "$1" "$2" >$t; qconf -Ahgrp $t; }}
queue() {{
    name=$1; shift; option=-Mq
    qconf -sq $name >$t 2>&1 || {{ option=-Aq; sed "s/^qname.*/qname $name/" /run/all.q >$t; }}
    for line; do sed -i "s#^${{line%% *}} .*#$line#" $t; done
    qconf $option $t
}}
quota() {{ printf '{{\\nname %s\\nenabled TRUE\\nlimit %s\\n}}\\n' "$1" "$2" >$t; qconf -Arqs $t; }}
"""
SAVE = """qconf -sc >/run/complex; qconf -sq all.q >/run/all.q
for host in gpu1 gpu2; do qconf -se $host | grep -Ev '^(load_values|processors)' >/run/$host; done
printf '#!/bin/sh\\necho SITE\\nexec "$@"\\n' >/usr/local/bin/own; chmod 755 /usr/local/bin/own
qconf -au researcher us; qconf -au nobody them"""
RESET = f"""qdel -f -u '*' || :; qmod -e '*' || :
for name in $(qconf -srqsl 2>/dev/null); do qconf -drqs $name; done
qconf -Aq /run/all.q || qconf -Mq /run/all.q; qconf -Me /run/gpu1; qconf -Me /run/gpu2
for name in $(qconf -sql | grep -vx all.q); do qconf -dq $name; done
for name in $(qconf -shgrpl 2>/dev/null && qconf -shgrpl); do qconf -dhgrp $name || :; done
qconf -Mc /run/complex; rm -rf {STARTER} /var/lib/gpulane/journals"""
STATE = f"""qconf -sc -sq '*' -se gpu1 -se gpu2 | grep -v ^load_values; qconf -srqs || :
for name in $(qconf -shgrpl 2>/dev/null); do qconf -shgrp $name; done; cat {STARTER} || :"""

OWN_NAMES = """
complexes 'ngpus ng INT <= YES YES 0 0'; group @t4 gpu1; group @gpunodes '@t4 gpu2'
qconf -mattr exechost complex_values ngpus=2 gpu1 gpu2
queue gpu.q 'hostlist @gpunodes' 'slots 2' 'h_rt 24:00:00' 'user_lists NONE,[gpu2=them]'
queue all.q 'slots 16,[@gpunodes=2]' 'h_rt 2:00:00' 'complex_values NONE,[@gpunodes=ngpus=0]' \
    'starter_method NONE,[@gpunodes=/usr/local/bin/own]'
quota fair 'users {*} queues gpu.q to ngpus=3'"""
SITES = {
    "a consumable per slot, nested groups and a starter": OWN_NAMES,
    "GPUs straight in all.q, on one host": """
        complexes 'gpu g INT <= YES JOB 0 0'; qconf -mattr exechost complex_values gpu=2 gpu2""",
    "no all.q, and counts in the queues through groups": """
        complexes 'gpu_card gc INT <= YES JOB 0 0'; group @a gpu1; group @b gpu2
        queue t4.q 'hostlist @a' 'slots 4' 'complex_values NONE,[@a=gpu_card=2]'
        queue a100.q 'hostlist @b' 'complex_values gpu_card=2' 'prolog /bin/true'
        queue cpu.q 'slots 4,[@b=0]'; qconf -dq all.q""",
    "the Rocks recipe": """
        complexes 'cudaonly co BOOL == FORCED NO 0 0'
        queue cuda.q 'slots 2' 'complex_values cudaonly=true'; queue all.q 'slots 6'""",
}
ACCESS = "access: {controller: submit, user: root}\n"


class GridAdmin(User):
    def root(self, script):
        return self.bed.admin(PRELUDE + script)

    def sh(self, script):
        return self.bed.run(["sh", "-c", script], cwd=self.folder).stdout

    def file(self, more="", old="", new=""):
        text = Path(self.bed.env["TEST_CLUSTER"]).read_text()
        return self.write("file.yaml", text.replace(old, new) + more)

    def cluster(self, action, file, *words, **options):
        return self.gpulane("cluster", action, file, *words, **options)

    def plan(self, file):
        return json.loads(self.cluster("plan", file, "--json").stdout)

    def on(self, instance, *names):
        lines = (line.split(None, 1) for line in self.root(f"qconf -sq {instance}").splitlines())
        found = {line[0]: line[1] for line in lines if line}
        return [found[name] for name in names]

    def qsub(self, name, options):
        self.write("job.sh", '#!/bin/sh\necho "[$CUDA_VISIBLE_DEVICES]"\nexec sleep 600\n')
        return self.sh(f"qsub -terse -cwd -j y -o {name} {options} job.sh").strip()

    def cards(self, name):
        log = self.folder / name
        return until(lambda: log.exists() and "]" in log.read_text() and log.read_text(), name)

    def can_run(self, options, mode="v"):
        return "found" in self.sh(f"qsub -w {mode} {options} -b y true 2>&1")


@pytest.fixture(scope="module")
def pool():
    with testbed.start("gridengine", bare=True) as bed:
        bed.admin(PRELUDE + SAVE)
        yield bed


@pytest.fixture
def admin(pool):
    with GridAdmin(Path(mkdtemp(dir=pool.workdir)), pool) as someone:
        yield someone
    pool.admin(PRELUDE + RESET)


@pytest.mark.parametrize("site", SITES)
def test_the_draft_and_a_plain_file_leave_a_working_site_alone(admin, site):
    admin.root(SITES[site])
    draft = admin.gpulane("cluster", "init", "--on", "gridengine").stdout
    assert 'gpus: "GPU:2"' in draft
    assert admin.plan(admin.write("draft.yaml", draft + ACCESS))["steps"] == []
    steps = admin.plan(admin.file())["steps"]
    assert [step["name"] for step in steps] == (["host gpu1"] if "one host" in site else [])


def test_edits_need_consent_and_are_undone_one_by_one(admin):
    admin.root(OWN_NAMES)
    start = admin.root(STATE)
    draft = admin.gpulane("cluster", "init", "--on", "gridengine").stdout + ACCESS
    assert "gpu2: not proved: no access to gpu.q" in draft
    job = admin.qsub("held", "-h -l ng=2")

    renaming = admin.write("renaming.yaml", draft.replace('"ngpus"', "gpu"))
    assert "--allow names" in admin.cluster("apply", renaming, "--yes", code=2).stderr
    assert admin.root(STATE) == start
    said = admin.cluster("apply", renaming, "--yes", "--allow", "names")
    assert "ngpus (or ng) stops working: 1 queued" in said.stdout + said.stderr
    assert "ngpus" not in admin.root(STATE) and "to gpu=3" in admin.root(STATE)
    assert admin.can_run("-l gpu=2") and not admin.can_run("-l gpu=1 -q all.q")
    admin.sh(f"qdel {job}")
    renamed = admin.root(STATE)

    further = admin.write("further.yaml", renaming.read_text().replace('"gpu.q"', "fast.q"))
    admin.cluster("apply", further, "--yes")
    assert admin.on("fast.q@gpu2", "user_lists", "h_rt", "slots") == ["them", "24:00:00", "2"]
    assert "queues gpu.q,fast.q to gpu=3" in admin.root(STATE)
    admin.cluster("revert", further, "--yes", "--last")
    assert admin.root(STATE) == renamed
    history = admin.cluster("history", further).stdout
    assert "undone" in history and "renaming.yaml" in history
    admin.cluster("revert", further, "--yes")
    assert admin.root(STATE) == start


@pytest.mark.parametrize("way", ["apply", "configure.sh"])
def test_a_new_queue_keeps_the_restrictions_of_each_host(admin, way):
    admin.root("""
        group @inner gpu2; group @lab @inner
        queue all.q 'slots 16,[@lab=2]' 'h_rt 2:00:00,[gpu1=1:00:00]' 'xuser_lists NONE,[@lab=us]' \
            'epilog NONE,[@lab=/bin/true]' 'starter_method NONE,[@lab=/usr/local/bin/own]'
        queue long.q 'hostlist gpu1'
        quota few 'users {*} queues {all.q} to slots=3'""")
    start = admin.root(STATE)

    def set_up(*words):
        if way == "apply":
            return admin.cluster("apply", admin.file(), "--yes", *words, code=None)
        admin.cluster("render", admin.file(), "--out", "out")
        script = f"PATH={PROGRAMS}:$PATH; cd '{admin.folder}/out/gridengine'; ./configure.sh"
        return admin.bed.run(
            ["sh", "-c", f"{script} && install -D gpu-starter {STARTER}"], root=True
        )

    if way == "configure.sh":
        assert "a quota for all.q leaves out cuda.q" in set_up().stderr
        admin.root("qconf -drqs few; quota few 'users {*} queues all.q,cuda.q to slots=3'")
        start = admin.root(STATE)
    assert "/usr/local/bin/own" in set_up().stderr and admin.root(STATE) == start
    admin.root("queue all.q 'starter_method NONE'; qmod -d all.q@gpu2")
    for words in (["--hosts", "gpu2"], []):
        done = set_up(*words)
        assert done.returncode == 0, done.stderr
        assert way != "apply" or not words or "it inherits xuser_lists" in done.stdout
    assert admin.sh("qselect -qs d | sort; qconf -srqsl") == "all.q@gpu2\ncuda.q@gpu2\nfew\n"
    admin.root("qmod -e '*'")
    names = ("h_rt", "xuser_lists", "epilog", "slots")
    assert admin.on("cuda.q@gpu1", *names) == ["1:00:00", "NONE", "NONE", "8"]
    assert admin.on("cuda.q@gpu2", *names) == ["2:00:00", "us", "/bin/true", "8"]
    assert [admin.on(f"all.q@gpu{n}", "slots") for n in (1, 2)] == [["6"], ["2"]]
    assert "queues all.q,cuda.q to slots=3" in admin.root(STATE)
    assert admin.on("long.q@gpu1", "starter_method", "slots") == [STARTER, "8"]
    assert admin.can_run("-l gpu=2,cuda,h=gpu1") and not admin.can_run("-l gpu=1,cuda,h=gpu2")
    assert not admin.can_run("-l gpu=1") and admin.plan(admin.file())["steps"] == []


def test_the_classic_form_gets_one_counted_gpu_and_a_revert_rolls_past_an_admins_drain(admin):
    start, file = admin.root(STATE), admin.file()
    admin.cluster("apply", file, "--yes")
    draft = admin.gpulane("cluster", "init", "--on", "gridengine").stdout
    assert admin.plan(admin.write("draft.yaml", draft + ACCESS))["steps"] == []
    classic = admin.qsub("classic", "-l cudaonly -q cuda.q -l h=gpu2")
    assert admin.cards("classic") == "[0]\n"
    assert not admin.can_run("-l gpu=2,cuda,h=gpu2", "p")
    wide = admin.qsub("wide", "-l gpu=1,cuda,h=gpu2 -pe smp 4")
    assert admin.cards("wide") == "[1]\n"
    assert not admin.can_run("-l cudaonly -q cuda.q -l h=gpu2", "p")
    states = [[gpu["state"] for gpu in host["gpus"]] for host in admin.json("gpus")["hosts"]]
    assert states == [["free", "free"], ["busy", "busy"]]
    admin.sh(f"qdel {wide}")

    revert = admin.start("cluster", "revert", file, "--yes")
    assert any("gpu2: waiting until it is idle" in line for line in revert.stderr)
    assert admin.sh("qselect -q cuda.q") == "cuda.q@gpu2\n"
    assert "_gpulane_queue" in admin.root(STATE)  # the pool's hosts share the starter's folder
    assert admin.can_run("-l h=gpu1", "p") and not admin.can_run("-l h=gpu2", "p")
    admin.root("qmod -d '*@gpu2'")
    admin.sh(f"qdel {classic}")
    assert revert.wait(180) == 0, revert.stderr.read()
    assert "gpu2: stays out of service" in revert.stderr.read()
    assert admin.sh("qselect -qs d") == "all.q@gpu2\n" and admin.root(STATE) == start


def test_what_the_first_release_set_up_and_drained_is_kept_and_reverted(admin):
    start, file, old = admin.root(STATE), admin.file(), released(admin)
    old("cluster", "apply", file, "--yes")
    draft = admin.gpulane("cluster", "init", "--on", "gridengine").stdout
    assert admin.plan(file)["steps"] == []
    assert admin.plan(admin.write("draft.yaml", draft + ACCESS))["steps"] == []

    # Its revert disables the queues, and is killed while it waits.
    job = admin.qsub("job", "-l gpu=1,cuda,h=gpu2")
    assert admin.cards("job") == "[0]\n"
    source = {"PYTHONPATH": str(admin.folder.parent / "release/src")}
    killed = admin.popen(
        [sys.executable, "-Bm", "gpulane", "cluster", "revert", file, "--yes"], source
    )
    assert any("waiting until it is idle" in line for line in killed.stderr)
    killed.kill()
    assert len(admin.sh("qselect -qs d").split()) == 4
    admin.sh(f"qdel {job}")
    until(lambda: not admin.sh("qstat"), "the job to end")
    admin.cluster("apply", admin.file("gridengine: {count_on: queue}\n"), "--yes")
    assert admin.sh("qselect -qs d") == "" and admin.can_run("-l gpu=2,cuda")
    assert admin.can_run("-q all.q") and "_gpulane_default=1" in admin.root(STATE)

    admin.cluster("revert", file, "--yes", "--hosts", "gpu1")
    assert admin.sh("qselect -q cuda.q") == "cuda.q@gpu2\n"
    assert admin.on("all.q@gpu1", "slots", "starter_method") == ["8", "NONE"]
    admin.cluster("revert", file, "--yes")
    assert admin.root(STATE) == start


def test_hosts_with_queues_of_their_own_can_share_the_starters_folder(admin):
    start = admin.root(STATE)
    file = admin.file("gridengine: {queue: a.q}\n", '"T4:2"', '"T4:2", gpu_queues: t.q')
    admin.cluster("apply", file, "--yes")
    assert admin.plan(file)["steps"] == []
    job = admin.qsub("a", "-l cuda -q a.q")
    assert admin.cards("a") == "[0]\n"
    admin.sh(f"qdel {job}")
    admin.cluster("revert", file, "--yes", "--hosts", "gpu2")
    job = admin.qsub("t", "-l cuda")
    assert admin.cards("t") == "[0]\n"
    admin.sh(f"qdel {job}")
    admin.cluster("revert", file, "--yes")
    assert admin.root(STATE) == start


def test_a_host_that_is_down_is_skipped_and_later_becomes_like_its_twin(admin):
    admin.root("""
        complexes 'cudaonly co BOOL == FORCED NO 0 0'; group @cuda gpu1
        queue cuda.q 'hostlist @cuda' 'slots 2' 'complex_values cudaonly=true'""")
    admin.bed.pool.stop_execd("gpu2")
    file = admin.file("gridengine: {assign: locks}\n")
    try:
        said = admin.cluster("apply", file, "--yes", code=None)
        assert "its execd doesn't answer" in said.stdout + said.stderr
        assert admin.sh("qselect -q cuda.q") == "cuda.q@gpu1\n"
        admin.qsub("job", "-l cudaonly -q cuda.q")
        assert admin.cards("job") == "[0]\n"
    finally:
        admin.bed.pool.start_execd("gpu2")
        admin.bed.pool.await_queues()
    too_many = admin.cluster("plan", admin.file(old="A100:2", new="A100:4"), code=2)
    assert "gpu2 is to offer 4 GPUs, but has 2" in too_many.stderr
    admin.cluster("apply", admin.file(), "--yes")
    assert "gpu1 gpu2" in admin.root("qconf -shgrp @cuda")
    assert admin.on("cuda.q@gpu2", "slots", "starter_method") == ["2", STARTER]

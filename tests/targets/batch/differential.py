"""Run the same scripts with a scheduler's own command and with gpulane, and compare the two."""

import re

from tests.harness import PROGRAMS
from tests.targets.batch.pools import native

# Saves all that a script sees in seen.ID, beside what `record` prints of the scheduler's own view.
LOOK = """
exec 9>"$HERE/seen.{id}"
{{
    env -0 | tr '\\n\\0' ' \\n' | sed 's/^/env /'
    echo "folder=$PWD"; echo "arguments=$#:$*"; echo "umask=$(umask)"; echo "line=$LINENO"
    echo "input=$(cat)"; echo "own_text=$(cksum <"$0")"
    echo "runs_itself=$(test -x "$0" && echo y)"
    echo "files=$(ulimit -n)"; echo "ignored=$(sed -n 's/^SigIgn:.//p' /proc/self/status)"
    echo "shell=$(readlink /proc/$$/exe) ${{BASH:+$(shopt -q login_shell && echo login)}}"
    echo "function=$(greet 2>/dev/null)"
    {record}
}} >&9
echo out; echo err >&2
"""
# What gpulane's launcher adds to a job's environment, and what counts the shells on the way.
ADDED = r"env (GPULANE_(JOB|TASK|ATTEMPT|NODE_RANK|GPU_UUIDS|MARK)|SHLVL|_|OLDPWD|LC_CTYPE)"
_SUBMITTER = """
cd "$0" || exit; umask 027; ulimit -n 900; greet() { echo hello; }; export -f greet
export HERE="$PWD" WORD='a b' id=1 name=2 line=3; exec "$@"
"""


def submit_both(user, name, text, own_command, words=(), env=None):
    """Submit a script both ways, each from a folder of its own. Gives gpulane's id for it."""
    for way in ("own", "lane"):
        user.write(f"{name}/{way}/job.sh", text)
        user.write(f"{name}/{way}/given", "some input")
        user.write(f"{name}/{way}/sub/kept", "")
    start = ("env", *(env or ()), "bash", "-c", _SUBMITTER)
    native(user, *start, f"{name}/own", *own_command, "job.sh", *words)
    arguments = ("--args", *words) if words else ()
    lane = (f"{PROGRAMS}/gpulane", "submit", "job.sh", *arguments)
    return native(user, *start, f"{name}/lane", *lane).strip()


def outcome(user, name, way, ignored, ids):
    """What each task saw, and the other files in the folder, with the ids and the way taken out."""
    folder = user.folder / name / way

    def plain(text):
        return re.sub(ids, "ID", text.replace(f"/{name}/{way}", "/HERE"))

    seen, files = [], {}
    for path in sorted(filter(lambda path: path.is_file(), folder.rglob("*"))):
        if path.name.startswith("seen."):
            pairs = (line.partition("=") for line in path.read_text().splitlines())
            kept = (pair for pair in pairs if not re.fullmatch(f"{ADDED}|{ignored}", pair[0]))
            seen.append({key: plain(value) for key, _, value in kept})
        else:
            files.setdefault(plain(str(path.relative_to(folder))), []).append(path.read_text())
    return seen, files


def differences(own, lane):
    """The values that differ between two outcomes, as a pair for each."""
    (own_seen, own_files), (lane_seen, lane_files) = own, lane
    assert own_seen and len(own_seen) == len(lane_seen)
    return {
        key: (one.get(key), other.get(key))
        for one, other in [*zip(own_seen, lane_seen, strict=True), (own_files, lane_files)]
        for key in one | other
        if one.get(key) != other.get(key)
    }

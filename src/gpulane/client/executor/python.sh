# Sets _gpulane_python to a worker's Python. Arguments: the client's own, if the node may see it, and
# the name of its version, such as python3.11. A Python that the job has chosen comes before both.
_gpulane_find_python() {
    [ "${_gpulane_python_before-}" = "$(command -v python3)$(command -v python)" ] ||
        [ -z "${_gpulane_python_before+set}" ] || set --
    for _gpulane_python in "$@" python3 python; do
        ! command -v "$_gpulane_python" >/dev/null || return 0
    done
    echo "gpulane: there is no Python on this worker's PATH. Give python=, image= or setup=." >&2
    exit 127
}

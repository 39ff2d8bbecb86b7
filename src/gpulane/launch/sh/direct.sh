# Under the embedded queue: starts the commands of a large, plain array from the launcher itself.
# A shell copies itself for a subshell, which costs half as much as a short task, but dash starts a
# simple command with vfork. So the launcher bears the task's mark while the command runs, and
# whoever looks for the task's processes leaves out _gl_lane.

# Replaces `_gl_run` and what it calls, unless the job has a variable that sh can't name.
# The job's variables go before the command, so that they never reach the launcher's own tools.
_gl_choose_way() {
    _gl_assignments=$(
        _gl_set() {
            case $1 in *[!A-Za-z0-9_]*) exit 1 ;; GPULANE_TASK | GPULANE_ATTEMPT) return ;; esac
            printf '%s="$_gl_value_%s" ' "$1" "$1"
        }
        _gl_task_environment
    ) && _gl_find_locks_flag || return 0
    eval "_gl_spawn() {
        $_gl_assignments GPULANE_TASK=\$gpulane_task GPULANE_ATTEMPT=\$gpulane_attempt \\
            GPULANE_MARK=\$_gl_tree \"\$@\" >&3 2>&4 3>&- 4>&- 5>&- 6>&- 7<&-
    }"
    _gl_set() { eval "_gl_value_$1=\$2"; }
    _gl_exec() { _gl_exec_directly "$@"; }
    _gl_run() { _gl_run_directly; }
    exec 5>>"$_gl_record"
    gpulane_note() { printf '%s\n' "$gpulane_task $gpulane_attempt $1 ${2-}" >&5; }
    _gl_lane=$$ _gl_is_door_open='' _gl_sought=''
    _gl_task_environment
    _gl_export_gpus
    _gl_find_workdir
}

# Sets _gl_locks_flag to this shell's flag for the limit in `_gl_mark`. Fails if it can't be set.
# shellcheck disable=SC3045
_gl_find_locks_flag() {
    for _gl_locks_flag in -w -x; do
        ! ulimit -S "$_gl_locks_flag" unlimited || return 0
    done 2>/dev/null
    return 1
}

# As `_gl_payload`, but it gives the command's exit code.
_gl_run_directly() {
    if [ -n "$gpulane_problem" ] || ! cd "$gpulane_work"; then
        (gpulane_fail "${gpulane_problem:-there is no folder $gpulane_work on $(uname -n)}") 2>&4
        return
    fi
    if [ -n "$_gl_is_door_open" ]; then
        _gl_print_door_head 1<>"$_gl_door"
    else
        _gl_open_door
        _gl_is_door_open=1
    fi
    _gl_command
}

# shellcheck disable=SC3045
_gl_exec_directly() {
    [ -z "$_gl_has_values" ] || _gl_task_environment
    [ "$_gl_sought" = "$1:${_gl_value_PATH-}" ] || _gl_seek_program "$1" || return
    shift
    ulimit -S "$_gl_locks_flag" "$_gl_tree"
    _gl_spawn "$_gl_found" "$@"
    set -- $?
    ulimit -S "$_gl_locks_flag" unlimited
    return "$1"
}

# Sets _gl_found to a word that starts this program. That is its path where the shell has a
# built-in or a function of the same name.
_gl_seek_program() {
    _gl_sought=''
    _gl_found=$(
        PATH=${_gl_value_PATH-$PATH}
        case $1$(command -v -- "$1") in */*) printf %s "$1"; exit ;; esac
        set -f
        IFS=:
        for _gl_folder in $PATH; do
            _gl_file=${_gl_folder:-.}/$1
            if [ -f "$_gl_file" ] && [ -x "$_gl_file" ]; then printf %s "$_gl_file"; exit; fi
        done
        printf '%s: command not found\n' "$1" >&4
        exit 127
    ) && _gl_sought=$1:${_gl_value_PATH-}
}

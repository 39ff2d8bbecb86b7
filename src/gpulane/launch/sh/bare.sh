# The command runs on the host.

# Gives the task a variable. Arguments: NAME VALUE.
_gl_set() {
    case $1 in
        # sh drops a name such as that of one of bash's exported functions, so `env` must set it.
        *[!A-Za-z0-9_]*)
            _gl_odd_count=$((${_gl_odd_count:-0} + 1))
            eval "_gl_odd_$_gl_odd_count=\$1=\$2"
            _gl_through_env="${_gl_through_env-} \"\$_gl_odd_$_gl_odd_count\"" ;;
        *) export "$1=$2" ;;
    esac
}

_gl_export_gpus() {
    [ -n "$_gl_hand_over" ] || return 0
    export CUDA_VISIBLE_DEVICES="$_gl_devices" NVIDIA_VISIBLE_DEVICES="${_gl_uuids:-none}"
    export CUDA_DEVICE_ORDER=PCI_BUS_ID
}

# Replaces this process with a command, which gets the task's variables and GPUs.
_gl_exec() {
    _gl_task_environment
    _gl_export_gpus
    case $1 in
        */*) ;;
        *) command -v -- "$1" >/dev/null ||
            { printf '%s: command not found\n' "$1" >&2; exit 127; } ;;
    esac
    case ${_gl_through_env:+$1} in
        '' | *=*) ;; # `env` would take such a program for a variable
        *) eval "set -- /usr/bin/env $_gl_through_env \"\$@\"" ;;
    esac
    [ -z "${_gl_witness-}" ] || trap - INT QUIT
    [ "${_gl_data_guard-}" != mount ] || _gl_exec_locked "$@"
    exec "$@"
}

# As `_gl_exec`, for shell text. Bash runs it, where the node has that.
_gl_exec_shell() {
    for _gl_shell in /bin/bash /usr/bin/bash /usr/local/bin/bash /bin/sh; do
        [ ! -x "$_gl_shell" ] || break
    done
    _gl_exec "$_gl_shell" -c "$1" gpulane
}

# Runs a guest: a command beside a running task. The client sends this part after attempt.sh, to a
# shell in the job's folder on the node. guest.py sets the _gl_guest_ variables and defines
# `_gl_guest_command` and `_gl_guest_first`. door.sh is the launcher's side.

# Tells the client something, on a line that no output holds by chance.
_gl_say() {
    printf '\036%s %s\n' "$_gl_guest_mark" "$*"
}

_gl_refuse() {
    _gl_say refused "$1"
    exit 125
}

# Sets _gl_door, _gl_tree and _gl_table_line, and _gl_process to one of the task's processes.
_gl_find_door() {
    for _gl_door in "$PWD"/running.*; do
        read -r _gl_rest _gl_task _gl_rank _gl_tree _gl_table_line _gl_lane <"$_gl_door" || continue
        [ "$_gl_task $_gl_rank" = "$_gl_guest_task $_gl_guest_node" ] || continue
        _gl_find_process && return 0
    done 2>/dev/null
    return 1
}

_gl_find_process() {
    _gl_process=$(_gl_marked "$_gl_tree" | grep -vx "${_gl_lane:-0}" | sort -n | head -n 1)
    [ -n "$_gl_process" ]
}

# Tries a command until it succeeds, for some seconds. A task runs before its command does.
_gl_await_start() {
    _gl_deadline=$(($(date +%s) + _gl_guest_patience))
    until "$@"; do
        [ "$(date +%s)" -lt "$_gl_deadline" ] || { _gl_say early; exit 125; }
        sleep 0.3 2>/dev/null || sleep 1
    done
}

# Replaces this shell's variables with those from which the launcher started the command.
_gl_take_variables() {
    for _gl_variable in $(export -p | sed -n 's/^export \([A-Za-z_][A-Za-z0-9_]*\).*/\1/p'); do
        [ "$_gl_variable" = PATH ] || command unset "$_gl_variable"
    done 2>/dev/null
    _gl_state_text=$(sed '/^export \(SHELL\|BASH\)OPTS=/d' "$_gl_door")
    _gl_restore
}

# The task's mark stays out, or the launcher would take the guest for a part of the task.
_gl_restore() {
    _gl_evaluate "$_gl_state_text"
    unset GPULANE_MARK
}

_gl_evaluate() {
    eval "$1"
}

# Gives this shell the launcher's functions, and goes to the task's folder.
# shellcheck disable=SC2154
_gl_load_launcher() {
    exec 8>&2 # a native script's launcher redirects its own streams as it loads
    eval "$(head -n $((_gl_table_line - 3)) "$_gpulane_launcher")"
    exec 2>&8 3>&- 4>&- 7<&- 8>&-
    _gl_restore
    _gl_dir=$_gpulane_dir _gl_script=$_gpulane_launcher gpulane_image=$_gpulane_image
    gpulane_work=$_gpulane_work gpulane_node_rank=$_gl_guest_node
    unset _gpulane_dir _gpulane_launcher _gpulane_work _gpulane_image
    gpulane_note() { :; }
    _gl_select "$gpulane_position"
    cd "$gpulane_work" || _gl_refuse "its folder $gpulane_work is gone"
    _gl_await_start test ! -e "$_gl_dir/python.tar" # which only the task may unpack
    [ "$_gl_data_guard" != mount ] || _gl_choose_guard
    [ -z "$gpulane_image" ] || _gl_use_container
}

# Has `_gl_exec` use the task's container. Apptainer's has no state, so a new one is its equal.
_gl_use_container() {
    _gl_find_runtime
    [ -z "$gpulane_problem" ] || _gl_refuse "$gpulane_problem"
    case $_gl_runtime in
        docker | podman)
            _gl_await_start _gl_container_runs
            _gl_exec() {
                _gl_mark $((_gl_guest_mark + 1)) # on SIGINT the client would leave the command behind
                set -- --env "GPULANE_MARK=$_gl_guest_mark" --workdir "$PWD" \
                    "gpulane-$_gl_tree${_gl_name_suffix-}" "$@"
                [ -z "$_gl_guest_terminal" ] || set -- --tty --env TERM "$@"
                exec "$_gl_program" exec --interactive "$@"
            } ;;
        enroot)
            _gl_name_container
            _gl_await_start test -e "$_gl_scratch/rc"
            _gl_exec() {
                ENROOT_LOGIN_SHELL=no exec enroot start --rw --conf "$_gl_scratch/conf" \
                    --rc "$_gl_scratch/rc" "$_gl_container" "$@"
            } ;;
    esac
}

_gl_container_runs() {
    set -- "gpulane-$_gl_tree${_gl_name_suffix-}"
    [ "$("$_gl_program" inspect --format '{{.State.Running}}' "$1" 2>&1)" = true ]
}

# Whether the scheduler has put the launcher in a container, and this shell outside it.
_gl_is_outside() {
    # shellcheck disable=SC3013
    [ -z "${_gpulane_image-}" ] && [ -e "/proc/$_gl_process/root/" ] &&
        ! [ "/proc/$_gl_process/root/" -ef / ] && ! [ "/proc/$_gl_host_pid/root/" -ef / ]
}

# For a task with no launcher: finds the first of its own processes in its container, and takes
# that one's variables. A later one may soon end, and the guest with it.
_gl_find_inner_process() {
    _gl_parents=$_gl_process _gl_process=''
    while [ -n "$_gl_parents" ] && [ -z "$_gl_process" ]; do
        _gl_parents=$(grep -lsE "^PPid:[[:space:]]*($_gl_parents)\$" /proc/[0-9]*/status |
            cut -d/ -f3 | paste -s -d '|' -)
        for _gl_pid in $(echo "$_gl_parents" | tr '|' ' '); do
            ! _gl_is_helper "$_gl_pid" || continue
            # shellcheck disable=SC3013
            [ ! -e "/proc/$_gl_pid/root/bin/" ] || [ "/proc/$_gl_pid/root/" -ef / ] || _gl_process=$_gl_pid
        done
    done
    [ -n "$_gl_process" ] || _gl_refuse "$_gl_out_of_reach"
    _gl_prelude=$(tr '\n\000' '\001\n' <"/proc/$_gl_process/environ" |
        sed -n "/^[A-Za-z_][A-Za-z0-9_]*=/{s/'/'\\\\''/g; s/=/='/; s/^/export /; s/\$/'/p;}" | tr '\001' '\n')
    # In a variable, since its values may be secret.
    export _gpulane_prelude="$_gl_prelude; gpulane_is_plain=1"
    _gpulane_dir=.
}

# Whether this process is one that Apptainer keeps beside a container's program.
_gl_is_helper() {
    grep -Eqsx 'appinit|sinit|starter(-suid)?|squashfuse.*|fuse(2fs|-overlayfs|rmount3?)' "/proc/$1/comm"
}

_gl_out_of_reach="the scheduler runs it in a container that its way in doesn't lead to"

# Runs this script again in that container. A user may join one that has a user namespace.
# shellcheck disable=SC2154
_gl_join() {
    set -- nsenter --target "$_gl_process" --preserve-credentials --root --wd
    for _gl_space in user:-U mnt:-m pid:-p net:-n ipc:-i; do
        # shellcheck disable=SC3013
        [ "/proc/$_gl_process/ns/${_gl_space%:*}" -ef "/proc/$$/ns/${_gl_space%:*}" ] ||
            set -- "$@" "${_gl_space#*:}"
    done
    _gl_said=$("$@" /bin/sh -c : 2>&1 </dev/null) || _gl_refuse "$_gl_out_of_reach ($_gl_said)"
    # shellcheck disable=SC2016
    exec "$@" /bin/sh -c 'eval "${_gpulane_prelude-}"; unset _gpulane_prelude; cd "$1" && eval "$2"' \
        sh "$_gpulane_dir" "$_gpulane_line"
}

# Kills the guest once the task or this shell is gone, which a killed launcher couldn't see to.
_gl_watch_over() {
    trap '' HUP INT QUIT TERM TSTP
    while [ -e "/proc/$$" ]; do
        [ -e "/proc/$_gl_process" ] || { [ -n "$_gl_door" ] && _gl_find_process; } || break
        sleep 1
    done
    _gl_kill_guest
}

# Spares a container's helpers, which would repeat the signal or unmount the image.
_gl_interrupt_guest() {
    set --
    for _gl_pid in $(_gl_marked "$_gl_guest_mark"); do
        _gl_is_helper "$_gl_pid" || set -- "$@" "$_gl_pid"
    done
    kill -s INT "$@" 2>/dev/null
}

_gl_kill_guest() {
    _gl_kill "$_gl_guest_mark"
    case ${_gl_used-podman} in docker | podman) _gl_kill $((_gl_guest_mark + 1)) ;; esac
}

_gl_has_task_ended() {
    [ -n "$_gl_door" ] || { [ ! -e "/proc/$_gl_process" ]; return; }
    [ ! -e "$_gl_door.guests" ] || ! _gl_find_process
}

# Runs a function as the guest, and tells the client of its start and its end.
_gl_host() {
    # A stream is left to the watcher, so that a server's last words still get through.
    if [ -n "$_gl_door" ] && [ -z "$_gl_guest_is_stream" ]; then
        echo "$_gl_guest_mark" >>"$_gl_door.guests" || _gl_refuse "the job's folder can't be written to"
    fi
    _gl_watch_over </dev/null >/dev/null 2>&1 &
    _gl_watcher=$!
    trap : INT QUIT
    [ -z "$_gl_guest_terminal" ] || { stty sane; stty iutf8; export TERM="$_gl_guest_terminal"; } 2>/dev/null
    _gl_say start
    [ -n "$_gl_guest_terminal" ] || _gl_say start >&2
    # This shell would report a command that a signal has killed.
    exec 8>&2 2>/dev/null
    (exec 2>&8 8>&-; _gl_mark "$_gl_guest_mark"; "$1")
    _gl_code=$?
    _gl_kill_guest
    kill -s KILL "$_gl_watcher"
    [ "$_gl_code" -le 128 ] || ! _gl_has_task_ended || _gl_code=over
    [ -n "$_gl_guest_terminal" ] || _gl_say end "$_gl_code" >&8
    [ -z "$_gl_guest_is_stream" ] || exit 0
    _gl_say end "$_gl_code"
    [ -z "${gpulane_linger_s-}" ] || sleep "$gpulane_linger_s"
    exit 0
}

_gl_guest_main() {
    if [ -n "${gpulane_is_plain-}" ]; then
        _gl_door='' _gl_process=${gpulane_process:-$$}
        [ -z "${gpulane_is_contained-}" ] || { _gl_find_inner_process; _gl_join; }
        _gl_exec() { exec "$@"; }
        _gl_exec_shell() { exec "$(command -v bash || echo sh)" -c "$1" gpulane; }
    else
        _gl_await_start _gl_find_door
        _gl_take_variables
        _gl_guest_first
        ! _gl_is_outside || _gl_join
        _gl_load_launcher
    fi
    _gl_host _gl_guest_command
}

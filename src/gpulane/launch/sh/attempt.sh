# One attempt at one task. The command writes to descriptors 3 and 4.

gpulane_stopping='' gpulane_timed_out='' gpulane_problem='' gpulane_ends_at='' _gl_names=''

# Ends the command's process, and records why the command can't run.
gpulane_fail() {
    printf 'gpulane: %s\n' "$1" >&2
    gpulane_note error "$(printf '%s' "$1" | tr '\n' ' ')"
    exit 125
}

gpulane_warn() {
    gpulane_note warning "$(printf '%s' "$1" | tr '\n' ' ')"
}

# Marks this process and all that it starts with a number, as their limit on file locks. Linux
# doesn't use that limit, and it stays with a process that leaves its session, loses its parent and
# clears its environment.
_gl_mark() {
    export GPULANE_MARK="$1"
    # shellcheck disable=SC3045
    { ulimit -S -x "$1" || ulimit -S -w "$1"; } 2>/dev/null
}

# Prints the ids of the processes that have this mark.
_gl_marked() {
    grep -lsa -e "^Max file locks  *$1 " -e "GPULANE_MARK=$1" \
        /proc/[0-9]*/limits /proc/[0-9]*/environ | cut -d/ -f3 | sort -u
}

# Signals marked processes, and fails if there are none. Arguments: the signal, the mark.
_gl_signal() {
    _gl_pids=$(_gl_marked "$2")
    [ -n "$_gl_pids" ] || return 1
    # shellcheck disable=SC2086
    kill -s "$1" $_gl_pids 2>/dev/null || :
}

# Asks the task to save its work and end. Arguments: the signal, and its number on Linux unless it
# is TERM. Any other goes only to the processes that catch it, lest it kill a shell around the
# program. Spared too are those whose end would be a trainer's: torchrun, PyTorch's data loaders
# and the readers of a pipe. So are a container's helpers, which would repeat the signal or unmount
# the image.
_gl_tell() (
    _gl_pids=$(_gl_marked "$_gl_tree") _gl_own='' _gl_programs='' _gl_shells='' _gl_sleepers=''
    _gl_clients='' _gl_frail='' _gl_bit=$((1 << (${2:-15} - 1)))
    [ "${_gl_runtime-}" != docker ] || _gl_pids="$_gl_pids $(_gl_marked_in_docker)"
    for _gl_pid in $_gl_pids; do
        _gl_read_process
        case ${_gl_runtime:+:}$_gl_process in
            :docker | :podman | :starter | :starter-suid) _gl_clients="$_gl_clients $_gl_pid"; continue ;;
            '' | : | :docker-init | :conmon | :slirp4netns | :pasta* | :squashfuse* | :fuse*) continue ;;
        esac
        if ! kill -s 0 "$_gl_pid" || is_spared "$_gl_pid" "$_gl_process"; then continue; fi
        _gl_own="$_gl_own $_gl_pid"
        case $_gl_process in
            pt_elastic | pt_data_worker) continue ;;
            sleep) _gl_sleepers="$_gl_sleepers $_gl_pid" ;;
        esac
        [ "$_gl_catches" -ne 0 ] || { [ -z "${2-}" ] && [ ! -p "/proc/$_gl_pid/fd/0" ]; } || continue
        case $_gl_process in
            sh | ?sh | ??sh)
                _gl_shells="$_gl_shells $_gl_pid"
                [ $((_gl_catches | _gl_ignores)) -ne 0 ] || _gl_frail="$_gl_frail $_gl_pid" ;;
            *) _gl_programs="$_gl_programs $_gl_pid" ;;
        esac
    done
    if [ -n "$_gl_programs" ]; then
        _gl_pids="$_gl_shells $_gl_programs"
        [ -z "${_gl_runtime-}" ] || [ -z "$_gl_frail" ] || _gl_hold_shells
    elif [ -n "${2-}" ] && [ -n "$_gl_shells" ]; then
        _gl_pids="$_gl_shells $_gl_sleepers" # a shell runs its trap only once `sleep` has ended
    else
        _gl_pids=${_gl_own:-$_gl_clients}
    fi
    # shellcheck disable=SC2086
    [ -z "$_gl_pids" ] || kill -s "$1" $_gl_pids
) 2>/dev/null

# Reads the name of process _gl_pid, and whether it catches or ignores the signal in _gl_bit.
_gl_read_process() {
    _gl_process='' _gl_catches=0 _gl_ignores=0
    while read -r _gl_key _gl_value; do
        case $_gl_key in
            Name:) _gl_process=$_gl_value ;;
            SigIgn:) _gl_ignores=$((0x${_gl_value#"${_gl_value%???????}"} & _gl_bit)) ;;
            SigCgt:) _gl_catches=$((0x${_gl_value#"${_gl_value%???????}"} & _gl_bit)) ;;
        esac
    done <"/proc/$_gl_pid/status"
}

# Kills the processes with this mark, and any that they start meanwhile.
_gl_kill() {
    for _gl_round in 1 2 3 4 5 6 7 8; do
        _gl_signal KILL "$1" || return 0
    done
}

_gl_pause() {
    sleep 0.1 2>/dev/null || sleep 1
}

# Sets _gl_port to one at which this launcher's tasks can have their ranks meet. Launchers that start
# together differ in their process ids, and the port of an earlier one is likely in use by now.
# Arguments: a text such as pid:[4026531836], whose number is added in, and whether to check that the
# port is free, which takes longer than a short task.
_gl_choose_port() {
    _gl_port=${1#*\[} _gl_port=${_gl_port%]}
    _gl_port=$(($$ + ${_gl_port:-0} * 97))
    # Below PyTorch's own ports, Kubernetes' node ports and those that the kernel hands out.
    while _gl_port=$((10000 + _gl_port % 19001)); [ -n "$2" ]; do
        _gl_is_listening "$_gl_port" || break
    done
}

# Whether a program listens at this port. The kernel lists those that do first.
_gl_is_listening() {
    for _gl_sockets in /proc/net/tcp /proc/net/tcp6; do
        while read -r _gl_rest _gl_address _gl_rest _gl_socket_state _gl_rest; do
            case $_gl_socket_state in st) continue ;; 0A) ;; *) break ;; esac
            [ $((0x${_gl_address#*:})) -ne "$1" ] || return 0
        done <"$_gl_sockets"
    done 2>/dev/null
    return 1
}

# Gives the task that port, for torchrun and for Lightning, unless the job has chosen one under
# either name. A port that it has only inherited from a task that submitted it is no choice.
_gl_give_port() {
    _gl_inherited=${_gl_value__gpulane_port-${_gpulane_port-}}
    _gl_master_port=${_gl_value_MASTER_PORT-${MASTER_PORT-}}
    _gl_pet_port=${_gl_value_PET_MASTER_PORT-${PET_MASTER_PORT-}}
    [ "$_gl_master_port" != "$_gl_inherited" ] || _gl_master_port=''
    [ "$_gl_pet_port" != "$_gl_inherited" ] || _gl_pet_port=''
    # Nor is what the last task in this shell took over from the other name.
    case ${_gl_named_ports-} in pet) _gl_master_port='' ;; master) _gl_pet_port='' ;; esac
    _gl_named_ports=${_gl_master_port:+master}${_gl_pet_port:+pet}
    _gl_set MASTER_PORT "${_gl_master_port:-${_gl_pet_port:-$_gl_port}}"
    _gl_set PET_MASTER_PORT "${_gl_pet_port:-${_gl_master_port:-$_gl_port}}"
    _gl_set _gpulane_port "$_gl_port"
}

# Tells the task where its ranks meet, under the names that PyTorch reads. script.py lists them.
# Arguments: ADDRESS PORT NODES, and this node's rank where the command runs on each.
gpulane_meet_at() {
    export MASTER_ADDR="$1" MASTER_PORT="$2" PET_MASTER_ADDR="$1" PET_MASTER_PORT="$2" PET_NNODES="$3"
    [ -z "${4-}" ] || export PET_NODE_RANK="$4"
}

_gl_task_environment() {
    _gl_job_environment
    # A native file gets what its scheduler gives, and a hook names the port of several nodes.
    [ -z "${_gl_port-}" ] || [ -n "${_gl_witness-}${_gl_spreads-}" ] || _gl_give_port
    _gl_set GPULANE_TASK "$gpulane_task"
    _gl_set GPULANE_ATTEMPT "$gpulane_attempt"
    _gl_set GPULANE_NODE_RANK "${gpulane_node_rank:-0}"
    _gl_set GPULANE_GPU_UUIDS "$_gl_uuids"
}

# Replaces this process with the task's command, in its folder.
_gl_payload() {
    [ -z "$gpulane_problem" ] || gpulane_fail "$gpulane_problem"
    _gl_find_workdir
    cd "$gpulane_work" 2>/dev/null || gpulane_fail "there is no folder $gpulane_work on $(uname -n)"
    before_command
    [ -n "$gpulane_is_interactive" ] || _gl_open_door
    _gl_command
}

# Runs a function with the attempt's logs and its mark. Call it in a subshell.
_gl_marked_payload() {
    exec >&3 2>&4 3>&- 4>&-
    _gl_mark "$_gl_tree"
    "$@"
}

# Removes the folder in which a native file's stand-in programs lay.
_gl_remove_stand_ins() {
    [ ! -d "${TMPDIR:-/tmp}/gpulane-$_gl_tree" ] || rm -rf "${TMPDIR:-/tmp}/gpulane-$_gl_tree"
}

# Waits for all the processes of a task that was told to stop. A shell dies on SIGTERM at once,
# while the program under it may still be saving its work.
_gl_linger() {
    [ -n "$gpulane_stopping$gpulane_timed_out" ] || return 0
    while [ -n "$(_gl_marked "$_gl_tree")" ]; do _gl_pause; done
}

# Starts the ranks, watches them, and exits with the highest of their codes.

# Signals the ranks and all that they have started.
_s_signal_step() {
    # shellcheck disable=SC2046,SC2086
    kill -s "$1" $({
        printf "%s\n" $_s_live | cut -d : -f 2
        grep -lsaF "GPULANE_STEP=$_s_state/$_s_step/" /proc/[0-9]*/environ | cut -d / -f 3
    } | sort -u) 2>/dev/null
}

_s_pass_on() {
    for _s_target in $_s_live; do kill -s "$1" "${_s_target#*:}" 2>/dev/null; done
}

# Passes SIGTERM on, unless it went to all the task's processes: a second could spoil a checkpoint.
_s_on_term() {
    _s_pause 0.3
    if kill -s 0 "$_s_witness" 2>/dev/null; then _s_end_step; fi
}

# Tells the ranks to stop. They have Slurm's usual 30 seconds.
_s_end_step() {
    [ -z "$_s_kill_at" ] || return 0
    _s_kill_at=$(($(date +%s) + 30))
    _s_signal_step TERM
}

# Prints the seconds in --time, as whole minutes. 0 is no limit.
_s_time_limit() {
    echo "$_s_time" | awk -F "[-:]" '{
        if (/-/) s = $1 * 86400 + $2 * 3600 + $3 * 60 + $4
        else s = NF == 3 ? $1 * 3600 + $2 * 60 + $3 : $1 * 60 + $2
        print (/^[0-9]/ ? int((s + 59) / 60) * 60 : 0)
    }'
}

# Opens descriptors 6 and 7 for the ranks' output and error. A file that is not open for appending
# gets a single writer, since programs that copy within the kernel would write over each other.
_s_share_streams() {
    _s_pipe=$_s_state/pipe.$_s_step
    true 7>&2 || exec 2>/dev/null # the script may have closed them
    true 2>/dev/null 6>&1 || exec >/dev/null
    exec 6>&1 7>&2
    [ "$_s_ranks" -gt 1 ] || return 0
    if _s_is_file_without_append 1 && mkfifo "$_s_pipe.out"; then
        (trap "" TERM HUP USR1 USR2; exec cat <"$_s_pipe.out") 6>&- 7>&- &
        _s_writers="$_s_writers $!"
        exec 6>"$_s_pipe.out"
    fi
    _s_is_file_without_append 2 || return 0
    # shellcheck disable=SC3013
    if [ "/proc/$$/fd/2" -ef "/proc/$$/fd/1" ]; then
        exec 7>&6
    elif mkfifo "$_s_pipe.err"; then
        (trap "" TERM HUP USR1 USR2; exec cat <"$_s_pipe.err" >&2) 6>&- 7>&- &
        _s_writers="$_s_writers $!"
        exec 7>"$_s_pipe.err"
    fi
}

# Whether this descriptor is a file without O_APPEND, which is 2000 in its octal flags.
_s_is_file_without_append() {
    [ -f "/proc/$$/fd/$1" ] && grep -q "^flags:.*[0145][0-7][0-7][0-7]$" "/proc/$$/fdinfo/$1"
}

# Starts the rank _s_rank in the background. srun's own input is on descriptor 9.
_s_start_rank() {
    _s_pipe=$_s_state/pipe.$_s_step.$_s_rank
    _s_find_file "$_s_input"
    _s_source=$_s_path
    if [ -z "$_s_source$_s_input" ] || [ "$_s_input" = all ]; then
        # Each rank gets all of the input.
        if [ "$_s_ranks" -eq 1 ]; then :
        elif [ -f /dev/fd/9 ]; then _s_source=/dev/fd/9
        elif [ -p /dev/fd/9 ] && mkfifo "$_s_pipe.in"; then
            _s_source=$_s_pipe.in _s_copies="$_s_copies pipe.$_s_step.$_s_rank.in"
        fi
    fi
    if [ -n "$_s_labels" ]; then
        mkfifo "$_s_pipe.out" "$_s_pipe.err"
        (_s_open_outputs; _s_label <"$_s_pipe.out") 9<&- &
        _s_writers="$_s_writers $!"
        (_s_open_outputs; _s_label <"$_s_pipe.err" >&2) 9<&- &
        _s_writers="$_s_writers $!"
    fi
    (
        exec >&6 2>&7 6>&- 7>&-
        if [ -n "$_s_labels" ]; then exec >"$_s_pipe.out" 2>"$_s_pipe.err"; else _s_open_outputs; fi
        if [ -n "$_s_source" ]; then exec <"$_s_source"; else exec <&9; fi
        exec 9<&-
        export GPULANE_STEP="$_s_state/$_s_step/"
        _s_become_rank "$@"
    ) &
    _s_live="$_s_live $_s_rank:$!"
}

# Takes in the end of a rank. Arguments: the rank and its exit code.
_s_rank_ended() {
    [ "$2" -le "$_s_worst" ] || _s_worst=$2
    [ -z "$_s_task_epilog" ] || SLURM_PROCID=$1 SLURM_LOCALID=$1 "$_s_task_epilog" >/dev/null
    [ "$_s_wait" -eq 0 ] || _s_give_up_at=${_s_give_up_at:-$(($(date +%s) + _s_wait + 1))}
    [ "$2" -ne 0 ] || return 0
    case $2 in
        137) _s_say "error: $_s_host: task $1: Killed" ;;
        143) _s_say "error: $_s_host: task $1: Terminated" ;;
        *) _s_say "error: $_s_host: task $1: Exited with exit code $2" ;;
    esac
    [ "$_s_kills" = 0 ] || _s_end_step
}

_s_check_clocks() {
    _s_now=$(date +%s)
    if [ "$_s_now" -ge "${_s_ends_at:-$((_s_now + 1))}" ]; then
        _s_say "error: *** STEP ${SLURM_JOB_ID-}.$_s_step ON $_s_host CANCELLED DUE TO TIME LIMIT ***"
        _s_ends_at=""
        _s_end_step
    fi
    for _s_moment in $_s_kill_at $_s_give_up_at; do
        [ "$_s_now" -lt "$_s_moment" ] || _s_signal_step KILL
    done
}

# Waits for the ranks. The shell's own words on those that were killed are dropped, so srun's
# error is on descriptor 8.
_s_watch() {
    _s_rounds=0
    while :; do
        _s_left=""
        for _s_one in $_s_live; do
            if kill -s 0 "${_s_one#*:}"; then _s_left="$_s_left $_s_one"; continue; fi
            wait "${_s_one#*:}"
            _s_rank_ended "${_s_one%:*}" $? 2>&8
        done
        _s_live=$_s_left _s_rounds=$((_s_rounds + 1))
        [ -n "$_s_live" ] || return 0
        [ -z "$_s_ends_at$_s_kill_at$_s_give_up_at" ] || _s_check_clocks 2>&8
        if [ "$_s_rounds" -le 100 ]; then _s_pause 0.05; else _s_pause 0.5; fi
    done 8>&2 2>/dev/null
}

# Waits for the ranks' last output, but for five seconds at most: a process that they have left, and
# that the kill has missed, may hold a pipe open for ever.
_s_await_writers() {
    _s_rounds=0
    for _s_one in $_s_writers; do
        while kill -s 0 "$_s_one" && [ $((_s_rounds += 1)) -le 100 ]; do _s_pause 0.05; done
    done
}

_s_run_ranks() {
    _s_rank=0 _s_last=$((_s_ranks - 1)) _s_worst=0 _s_writers=""
    [ "$_s_limit" -eq 0 ] || _s_ends_at=$(($(date +%s) + _s_limit))
    sleep 2147483647 </dev/null >/dev/null 2>&1 &
    _s_witness=$!
    trap _s_on_term TERM INT HUP
    trap "_s_pass_on USR1" USR1
    trap "_s_pass_on USR2" USR2
    _s_share_streams
    exec 9<&0
    while [ "$_s_rank" -lt "$_s_ranks" ]; do
        _s_start_rank "$@"
        _s_rank=$((_s_rank + 1))
    done
    exec 6>&- 7>&-
    if [ -n "$_s_copies" ]; then
        # shellcheck disable=SC2086
        (cd "$_s_state" && trap "" PIPE && exec tee $_s_copies <&9 >/dev/null 2>&1) &
        _s_copier=$!
    fi
    _s_watch
    {
        _s_signal_step KILL
        # shellcheck disable=SC2086
        kill -s KILL "$_s_witness" $_s_copier
        # shellcheck disable=SC2086
        wait "$_s_witness" $_s_copier
        _s_await_writers
    } 2>/dev/null
    rm -f "$_s_state/pipe.$_s_step".*
}

_s_main() {
    _s_state=${0%/*}
    _s_read_options "$@"
    shift "$_s_skipped"
    [ $# -gt 0 ] || _s_fail 1 "fatal: No command given to execute."
    for _s_item; do
        [ "$_s_item" != : ] || _s_fail 1 "error: a step with several components needs Slurm"
    done
    [ -z "$_s_is_multi" ] || [ -r "$1" ] || _s_fail 1 "error: Could not open multi_prog config file $1"
    _s_size_step "$1"
    _s_rank=0
    while [ -n "$_s_is_multi" ] && [ "$_s_rank" -lt "$_s_ranks" ]; do
        _s_program_of_rank "$1" >/dev/null ||
            _s_fail 1 "error: Configuration file $1 invalid, no record for task id $_s_rank"
        _s_rank=$((_s_rank + 1))
    done
    [ -z "$_s_is_test" ] || _s_fail 0 "the step would start now"
    _s_start_step
    _s_make_files
    _s_limit=0
    [ -z "$_s_time" ] || _s_limit=$(_s_time_limit)
    [ -z "$_s_prolog" ] || "$_s_prolog" "$@"
    if [ "$_s_ranks:$_s_limit$_s_labels$_s_epilog$_s_task_epilog" = 1:0 ]; then
        _s_rank=0
        _s_find_file "$_s_input"
        [ -z "$_s_path" ] || exec <"$_s_path" || exit
        _s_open_outputs
        _s_become_rank "$@"
    fi
    _s_run_ranks "$@"
    [ -z "$_s_epilog" ] || "$_s_epilog" "$@"
    exit "$_s_worst"
}

# The script may have exported its shell's options.
set +aeux
_s_main "$@"

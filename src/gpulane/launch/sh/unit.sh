# Started by a scheduler: runs this unit's tasks in turn, each with its retries.

_gl_stop() {
    _gl_stopping=1
    _gl_signal TERM "$_gl_tree"
}

# In the background, so that the scheduler's SIGTERM can be passed on.
_gl_supervise() {
    _gl_timed_out='' _gl_problem=$_gl_unit_problem _gl_code=143
    _gl_before
    if [ -z "$_gl_stopping" ]; then
        { read -r _gl_began _gl_rest </proc/uptime; } 2>/dev/null || _gl_began=0
        _gl_marked_payload "$1" </dev/null &
        _gl_child=$!
        _gl_await 2>/dev/null
        _gl_settle
        _gl_linger
        _gl_left_nothing 2>/dev/null || _gl_kill "$_gl_tree"
    fi
    _gl_after
}

# A prologue may replace this, to wait for a signal that the scheduler has yet to send.
_gl_settle() { :; }

# A signal cuts `wait` short. Asked again, a shell that had the result already may say 127.
_gl_await() {
    _gl_interrupted=''
    wait "$_gl_child"
    _gl_code=$?
    while [ -n "$_gl_interrupted" ] && [ "$_gl_code" -gt 128 ]; do
        _gl_interrupted='' _gl_earlier=$_gl_code
        kill -s 0 "$_gl_child" && _gl_earlier=127
        wait "$_gl_child"
        _gl_code=$?
        [ "$_gl_code" -ne 127 ] || _gl_code=$_gl_earlier
    done
}

# Spares a short task the search of all processes: whatever it started has a later id than its own.
_gl_left_nothing() {
    read -r _gl_uptime _gl_rest </proc/uptime && read -r _gl_rest </proc/loadavg || return 1
    _gl_last=${_gl_rest##* } _gl_pid=$_gl_child
    [ $((${_gl_uptime%.*} - ${_gl_began%.*})) -le 1 ] || return 1 # or ids may have wrapped round
    [ "$_gl_last" -ge "$_gl_pid" ] && [ "$_gl_last" -lt $((_gl_pid + 500)) ] || return 1
    while [ "$_gl_pid" -lt "$_gl_last" ]; do
        _gl_pid=$((_gl_pid + 1))
        [ ! -e "/proc/$_gl_pid" ] || return 1
    done
    read -r _gl_rest </proc/loadavg && [ "${_gl_rest##* }" = "$_gl_last" ]
}

_gl_run_attempt() {
    _gl_tree=$((_gl_tree - _gl_tree % 1000 + (_gl_tree + 2) % 1000))
    _gl_note start "$_gl_now $_gl_host" || exit 125
    _gl_note gpus "$_gl_uuids"
    _gl_open_logs || { _gl_note error "its log can't be written"; exit 125; }
    _gl_supervise _gl_start
    if [ -n "$_gl_spreads" ] && grep -q "^$_gl_task $_gl_attempt timeout" "$_gl_record"; then
        _gl_timed_out=1
    fi
    [ -z "$_gl_timed_out" ] || _gl_code=124
    _gl_now=$(date +%s)
}

# One node's share of an attempt. Each keeps its own clock, as srun can't pass SIGTERM on.
_gl_run_node() {
    _gl_files_before() { :; }
    _gl_files_after() { :; }
    _gl_unit_problem=$_gl_problem
    exec 3>&1 4>&2
    _gl_supervise _gl_payload
    # Success, lest the other nodes be killed while they save their work.
    [ -z "$_gl_timed_out" ] || exit 0
    exit "$_gl_code"
}

# A scheduler signals a job's processes one by one, so the command may die of it before the
# launcher hears. Whether that is a cancel, a time limit or a preemption, only the scheduler knows.
_gl_is_stopped() {
    [ -z "$_gl_timed_out" ] || return 1
    case $_gl_code in 137 | 143) [ -n "$_gl_stopping" ] || sleep 1 ;; esac
    [ -n "$_gl_stopping" ]
}

# A requeued unit carries on from its record: ended tasks stay ended, others get a new attempt.
_gl_recall() {
    _gl_failures=0 _gl_attempt=$((_gl_attempt + _gl_restarts * (_gl_retries + 1)))
    [ -n "$_gl_requeued" ] || return 0
    while read -r _gl_old_task _gl_old_attempt _gl_key _gl_value; do
        [ "$_gl_old_task" = "$_gl_task" ] || continue
        case $_gl_key in
            start) _gl_attempt=$((_gl_old_attempt + 1)) ;;
            retry) _gl_failures=$((_gl_failures + 1)) ;;
            exit)
                [ "$_gl_status" -ne 0 ] || _gl_status=${_gl_value%% *}
                return 1 ;;
        esac
    done <"$_gl_record"
}

_gl_run_task() {
    _gl_recall || return 0
    [ -z "$_gl_stopping" ] || { _gl_status=143; return; }
    while :; do
        _gl_run_attempt
        if _gl_is_stopped; then
            [ -z "${_gl_awaits_retry-}" ] || _gl_files_after
            _gl_note stopped "$_gl_code $_gl_now"
            _gl_status=143
            return
        elif [ "$_gl_code" -eq 0 ] || [ "$_gl_failures" -ge "$_gl_retries" ]; then
            _gl_note exit "$_gl_code $_gl_now"
            [ "$_gl_status" -ne 0 ] || _gl_status=$_gl_code
            return 0
        else
            _gl_note retry "$_gl_code $_gl_now"
            _gl_failures=$((_gl_failures + 1)) _gl_attempt=$((_gl_attempt + 1))
        fi
    done
}

_gl_run_unit() {
    _gl_unit_problem=$_gl_problem _gl_now=$(date +%s)
    _gl_position=$((_gl_unit * _gl_pack))
    _gl_end=$((_gl_position + _gl_pack))
    while [ "$_gl_position" -lt "$_gl_end" ] && [ "$_gl_position" -lt "$_gl_count" ]; do
        _gl_select "$_gl_position"
        _gl_run_task
        _gl_position=$((_gl_position + 1))
    done
}

_gl_main() {
    _gl_host=${_gl_host:-$(uname -n)} _gl_status=0 _gl_interrupted='' _gl_requeued=''
    [ ! -s "${_gl_record-}" ] || _gl_requeued=1
    _gl_tree=$(((1000000000 + $(date +%s) % 1000000000) * 4200000000 + $$ * 1000))
    trap '_gl_interrupted=1; _gl_stop' TERM INT HUP
    # Grid Engine warns of a kill with these, and Slurm sends them on request.
    trap '_gl_interrupted=1' USR1 USR2
    if [ "${1-}" = --node ]; then
        _gl_select "$2"
        _gl_attempt=$3
        _gl_with_gpus _gl_run_node
    fi
    # The nodes' own clocks come first.
    [ -z "$_gl_spreads" ] || _gl_term_after=$((${_gl_term_after:-0} + ${_gl_kill_after:-0} + 10))
    _gl_with_gpus _gl_run_unit
    _gl_epilogue
    exit "$_gl_status"
}

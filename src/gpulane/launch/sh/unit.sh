# Started by a scheduler: runs this unit's tasks in turn, each with its further attempts.

gpulane_stop_within_s='' _gl_stop_timer='' _gl_has_left='' gpulane_is_cancelled=''

# Passes the scheduler's signal on. Where a hook has set a time, SIGKILL follows after that.
_gl_stop() {
    if [ -n "$gpulane_stop_within_s" ] && [ "$gpulane_stopping" != 1 ]; then
        { sleep "$gpulane_stop_within_s" && _gl_kill "$_gl_tree"; } >/dev/null 2>&1 3>&- 4>&- 8>&- &
        _gl_stop_timer=$!
    fi
    gpulane_stopping=1
    _gl_pass_on "$1"
}

# Sets the traps, and gives a stop to all the task's processes. signals.sh replaces both.
_gl_listen() {
    trap '_gl_interrupted=1; _gl_stop TERM' TERM INT HUP
    # Grid Engine warns of a kill with these, and Slurm sends them on request.
    trap '_gl_interrupted=1' USR1 USR2
}

_gl_pass_on() {
    _gl_tell TERM
}

# Whether the user has cancelled the current task alone, and what acts on that while it runs.
# cancel.sh replaces both.
_gl_is_cancelled() { false; }
_gl_watch_for_cancel() { :; }

# Has a cancelled task's attempt end as a stopped one does. `_gl_run_task` takes that back.
_gl_heed_cancel() {
    ! _gl_is_cancelled || gpulane_is_cancelled=1 gpulane_stopping=${gpulane_stopping:-task}
}

# Runs a function as the attempt's command, and cleans up after it. It runs in the background, so
# that the scheduler's SIGTERM can be passed on.
_gl_supervise() {
    gpulane_timed_out='' gpulane_problem=$_gl_unit_problem gpulane_code=143
    _gl_before
    _gl_heed_cancel # after `start`, so that a task which a client sees waiting never runs
    if [ -z "$gpulane_stopping" ]; then
        { read -r _gl_began _gl_rest </proc/uptime; } 2>/dev/null || _gl_began=0
        _gl_start_sampler
        _gl_marked_payload "$1" </dev/null &
        _gl_child=$!
        _gl_await 2>/dev/null
        _gl_heed_cancel
        [ -z "$gpulane_is_node_share" ] || _gl_note_end_on_node
        _gl_note_cpu_time
        after_command
        [ -z "${_gl_witness-}" ] || [ -n "$gpulane_is_cancelled" ] || _gl_tell_the_rest
        [ -z "$gpulane_is_cancelled" ] || gpulane_stopping=${gpulane_stopping:-task} # despite the hook
        _gl_linger
        _gl_stop_sampler
        _gl_left_nothing 2>/dev/null || _gl_kill "$_gl_tree"
        _gl_remove_stand_ins
    fi
    [ -n "$gpulane_is_node_share" ] || _gl_judge
    _gl_after
}

# Settles the attempt's exit code. Sets _gl_sequel to what follows it: `retry`, `resume` or nothing,
# and _gl_must_move if that needs a new allocation.
_gl_judge() {
    if [ -n "$_gl_spreads" ] && _gl_has_timeout_note; then
        gpulane_timed_out=1
    fi
    if [ -n "$_gl_spreads" ] && [ "$gpulane_code" -ne 0 ] && [ -z "$gpulane_stopping" ]; then
        # The scheduler's own code may be that of a node which it has killed for another's failure.
        _gl_said=$(_gl_first_failure)
        gpulane_code=${_gl_said:-$gpulane_code}
    fi
    [ -z "$gpulane_timed_out" ] || gpulane_code=124
    _gl_sequel='' _gl_must_move=''
    if [ -n "$gpulane_timed_out" ] && [ "$_gl_resume" -gt 0 ]; then
        [ "$gpulane_resumes" -ge "$_gl_resume" ] || _gl_sequel=resume _gl_must_move=1
    elif [ -n "$gpulane_timed_out" ] && [ -n "${_gl_may_be_cut-}" ]; then
        _gl_sequel=resume _gl_must_move=1 # a worker's earlier tasks have had its time
    elif [ "$gpulane_code" -ne 0 ] && [ "$gpulane_failures" -lt "$_gl_retries" ]; then
        _gl_sequel=retry
        _gl_has_room || _gl_must_move=1
    fi
}

# Whether the task's next attempt will follow at once, in the folder as it is.
_gl_goes_on_here() {
    [ -n "$_gl_sequel" ] && [ -z "$gpulane_stopping$_gl_must_move" ]
}

# Waits for the command, and sets gpulane_code. A signal cuts `wait` short. Asked again, a shell
# that had the result already may say 127.
_gl_await() {
    _gl_interrupted=''
    wait "$_gl_child"
    gpulane_code=$?
    while [ -n "$_gl_interrupted" ] && [ "$gpulane_code" -gt 128 ]; do
        _gl_interrupted='' _gl_earlier=$gpulane_code
        if kill -s 0 "$_gl_child"; then
            _gl_earlier=127
            wait "$_gl_child"
        else
            _gl_collect
        fi
        gpulane_code=$?
        [ "$gpulane_code" -ne 127 ] || gpulane_code=$_gl_earlier
    done
}

# Gives the code of a command that has ended, or 127. Bash loses it if a signal comes at that very
# moment, and would then wait for all its other children.
_gl_collect() {
    _gl_is_lost=''
    trap '_gl_is_lost=1' CONT
    { sleep 1 && kill -s CONT $$; } >/dev/null 3>&- 4>&- 8>&- &
    wait "$_gl_child"
    set -- $? $!
    kill -s KILL "$2"
    trap - CONT
    [ -z "$_gl_is_lost" ] || return 127
    return "$1"
}

# Whether the command has surely left no process. This spares a short task the search of all
# processes, since whatever it started has a later id than its own.
_gl_left_nothing() {
    read -r _gl_uptime _gl_rest </proc/uptime && read -r _gl_rest </proc/loadavg || return 1
    _gl_last=${_gl_rest##* } _gl_pid=$_gl_child
    [ $((${_gl_uptime%.*} - ${_gl_began%.*})) -le 1 ] || return 1 # or ids may have wrapped round
    [ "$_gl_last" -ge "$_gl_pid" ] && [ "$_gl_last" -lt $((_gl_pid + 500)) ] || return 1
    while [ "$_gl_pid" -lt "$_gl_last" ]; do
        _gl_pid=$((_gl_pid + 1))
        [ ! -e "/proc/$_gl_pid" ] || [ "$_gl_pid" = "$_gl_sampler_child" ] || return 1
    done
    read -r _gl_rest </proc/loadavg && [ "${_gl_rest##* }" = "$_gl_last" ]
}

_gl_run_attempt() {
    # A new mark for each attempt. The odd one after it is for the clock and the sampler.
    _gl_tree=$((_gl_tree - _gl_tree % 1000 + (_gl_tree + 2) % 1000))
    gpulane_note start "$_gl_now $gpulane_host" || exit 125
    gpulane_note gpus "$_gl_uuids"
    _gl_open_logs || { gpulane_note error "its log can't be written"; exit 125; }
    _gl_supervise _gl_start
    _gl_now=$(date +%s)
}

# Notes the command's end on this node, which is no failure if it was told to stop. That is done at
# once, since the other nodes' commands may fail for the loss of this one.
_gl_note_end_on_node() {
    [ "$gpulane_code$gpulane_stopping$gpulane_timed_out" != 143 ] || sleep 1
    case $gpulane_code:$gpulane_stopping$gpulane_timed_out in
        [1-9]*:) _gl_leave_nodes failed ;;
        *) _gl_leave_nodes '' ;;
    esac
}

# Runs one node's share of an attempt. Each keeps its own clock, as srun can't pass SIGTERM on.
_gl_run_node() {
    _gl_files_before() { :; }
    _gl_files_after() { :; }
    _gl_unit_problem=$gpulane_problem
    _gl_join_nodes || exit
    _gl_supervise _gl_payload
    # Success, lest the other nodes be killed while they save their work.
    [ -z "$gpulane_timed_out$gpulane_is_cancelled" ] || exit 0
    exit "$gpulane_code"
}

# Whether the scheduler ended the attempt. It signals a job's processes one by one, so the command
# may die before the launcher hears. Only the scheduler knows if it was a cancel, a time limit or a
# preemption.
_gl_is_stopped() {
    [ -z "$gpulane_timed_out" ] || return 1
    case $gpulane_code in 137 | 143) [ -n "$gpulane_stopping" ] || sleep 1 ;; esac
    [ -n "$gpulane_stopping" ]
}

# Runs the current task until it has ended, is stopped or waits for a new allocation.
_gl_run_task() {
    gpulane_is_cancelled=''
    _gl_recall || return 0
    recall_task
    [ -z "$gpulane_stopping" ] || { gpulane_status=143; return; }
    ! _gl_is_cancelled || { _gl_end_as_cancelled; return; }
    # Earlier tasks' retries may have taken this one's time.
    [ -z "${_gl_sequel+any}" ] || _gl_has_room || ! _gl_requeue || return 0
    while :; do
        _gl_run_attempt
        [ -z "$gpulane_is_cancelled" ] || { _gl_end_as_cancelled; return; }
        if _gl_is_stopped; then
            [ -z "${_gl_awaits_retry-}" ] || _gl_files_after
            gpulane_note stopped "$gpulane_code $_gl_now"
            gpulane_status=143
            return
        fi
        case $_gl_sequel in
            retry) gpulane_failures=$((gpulane_failures + 1)) ;;
            resume) gpulane_resumes=$((gpulane_resumes + 1)) ;;
            *) break ;;
        esac
        gpulane_note "$_gl_sequel" "$gpulane_code $_gl_now"
        if [ -n "$_gl_must_move" ]; then
            ! _gl_requeue || { gpulane_note requeue; return 0; }
            # A retry makes do with the time that is left, if there is any.
            [ -z "$gpulane_timed_out" ] || break
        fi
        gpulane_attempt=$((gpulane_attempt + 1))
    done
    if [ -n "$gpulane_timed_out" ] && [ -z "$_gl_sequel" ] && [ "$_gl_resume" -gt 0 ]; then
        gpulane_note resumed "$gpulane_resumes"
    fi
    gpulane_note exit "$gpulane_code $_gl_now"
    after_task
    [ "$gpulane_status" -ne 0 ] || gpulane_status=$gpulane_code
}

# Ends a task that has been cancelled alone, so that the unit goes on with its next.
_gl_end_as_cancelled() {
    [ "$gpulane_stopping" != task ] || gpulane_stopping=''
    gpulane_is_cancelled=1 gpulane_code=143 gpulane_timed_out=''
    gpulane_note cancelled
    gpulane_note exit "$gpulane_code $_gl_now"
    after_task
    [ "$gpulane_status" -ne 0 ] || gpulane_status=$gpulane_code
}

# Prints how many of the unit's tasks are yet to end, the current one included.
gpulane_tasks_left() {
    echo $(((_gl_end < _gl_count ? _gl_end : _gl_count) - gpulane_position))
}

# Prints the task at a position of this round.
gpulane_task_at() (
    _gl_select "$1" && echo "$gpulane_task"
)

# Runs the unit's own tasks. workers.sh replaces it.
_gl_run_unit() {
    _gl_unit_problem=$gpulane_problem _gl_now=$(date +%s)
    gpulane_position=$((gpulane_unit * _gl_pack))
    _gl_end=$((gpulane_position + _gl_pack))
    while [ "$gpulane_position" -lt "$_gl_end" ] && [ "$gpulane_position" -lt "$_gl_count" ]; do
        _gl_select "$gpulane_position"
        _gl_run_task
        [ -z "$_gl_has_left" ] || return 0
        gpulane_position=$((gpulane_position + 1))
    done
}

_gl_main() {
    _gl_begin "$@"
    _gl_open_record "$gpulane_unit"
    _gl_check_after
    gpulane_host=${gpulane_host:-$(uname -n)} gpulane_status=0 _gl_interrupted='' _gl_requeued=''
    [ ! -s "$_gl_record" ] || _gl_requeued=1
    # The mark of the task's processes, which no other launcher on this node has.
    _gl_tree=$(((1000000000 + $(date +%s) % 1000000000) * 4200000000 + $$ * 1000))
    _gl_listen
    # Where a site gives each job its own process ids, their namespace tells launchers apart.
    _gl_choose_port "$(readlink /proc/self/ns/pid 2>/dev/null)" check
    if [ -n "$gpulane_is_node_share" ]; then
        _gl_select "$2"
        gpulane_attempt=$3
        _gl_with_gpus _gl_run_node
    fi
    # The nodes' own clocks come first.
    [ -z "$_gl_spreads" ] || _gl_clock_lag=$((${_gl_kill_after:-0} + 10))
    _gl_with_gpus _gl_run_unit
    gpulane_stop_within_s=''
    [ -z "$_gl_stop_timer" ] || kill -s KILL "$_gl_stop_timer" 2>/dev/null # it holds the streams
    after_unit
    exit "$gpulane_status"
}

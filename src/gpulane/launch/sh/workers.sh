# Makes the unit a worker, which takes the round's next unclaimed task until none is left.
#
# claims/ROUND/POSITION is a link to the record of the worker that has that task. Making a link
# either succeeds or fails as a whole, on NFS too, and a claim is never given up. So no task starts
# in two workers. claims/ROUND/worker.UNIT says how far a worker has come, and `idle` after that
# while it waits for a new allocation with no task in hand.

_gl_run_unit() {
    _gl_unit_problem=$gpulane_problem _gl_now=$(date +%s) _gl_longest=''
    _gl_arrived=$_gl_now _gl_claims=$_gl_dir/claims/$_gl_round_number
    mkdir -p "$_gl_claims" && : >>"$_gl_record" || exit 125
    ! _gl_find_task_in_hand || _gl_work
    _gl_requeued='' # the record says nothing of the tasks to come
    while [ -z "$_gl_has_left$gpulane_stopping" ] && _gl_find_unclaimed; do
        # A node that can run no command would fail all the tasks at once.
        [ -z "$_gl_unit_problem" ] || [ -z "$_gl_longest" ] || return 0
        _gl_has_time_for_more || { _gl_move_on; return 0; }
        ! _gl_claim_task || _gl_work
    done
    [ -z "$gpulane_stopping" ] || gpulane_status=143
    [ -n "$_gl_has_left$gpulane_stopping" ] || _gl_dismiss_idle_workers
}

# Sets the position to go on from. Succeeds if an earlier start of this worker had claimed it.
_gl_find_task_in_hand() {
    _gl_read_mark "$_gl_claims/worker.$gpulane_unit"
    gpulane_position=$_gl_reached
    ! _gl_is_own_claim || return 0
    for _gl_file in "$_gl_claims"/worker.*; do
        _gl_read_mark "$_gl_file"
        [ "$_gl_reached" -le "$gpulane_position" ] || gpulane_position=$_gl_reached
    done
    return 1
}

# Sets _gl_reached and _gl_is_idle from a worker's file.
_gl_read_mark() {
    { read -r _gl_reached _gl_is_idle <"$1"; } 2>/dev/null || _gl_reached=0 _gl_is_idle=''
    [ -e "$1" ] || _gl_is_idle=idle
}

_gl_is_own_claim() {
    # shellcheck disable=SC3013
    [ "$_gl_claims/$gpulane_position" -ef "$_gl_record" ]
}

_gl_find_unclaimed() {
    while [ -L "$_gl_claims/$gpulane_position" ]; do gpulane_position=$((gpulane_position + 1)); done
    [ "$gpulane_position" -lt "$_gl_count" ]
}

# Fails if another worker was quicker. NFS may report a failure for a link that it has made.
_gl_claim_task() {
    echo "$gpulane_position" >"$_gl_claims/worker.$gpulane_unit" || exit 125
    set -- "../../records/${_gl_record##*/}" "$_gl_claims/$gpulane_position"
    _gl_complaint=$(ln -s "$1" "$2" 2>&1) || _gl_is_own_claim || {
        [ -L "$2" ] || [ -n "$gpulane_stopping" ] || { echo "gpulane: $_gl_complaint" >&2; exit 125; }
        return 1
    }
}

_gl_work() {
    _gl_taken_at=$_gl_now
    unset _gl_sequel
    _gl_select "$gpulane_position"
    _gl_run_task
    _gl_took=$((_gl_now - _gl_taken_at))
    [ "$_gl_took" -lt "${_gl_longest:-0}" ] || _gl_longest=$_gl_took
}

# Whether to take a further task in this allocation: if its whole `time` fits, or else while half
# the allocation is left, and twice the longest task so far. In that case it sets _gl_may_be_cut.
_gl_has_time_for_more() {
    _gl_may_be_cut=''
    [ -n "$gpulane_ends_at" ] && [ -n "$_gl_longest" ] || return 0
    _gl_left=$((gpulane_ends_at - _gl_now))
    [ -z "${_gl_time-}" ] || [ "$_gl_left" -lt $((_gl_time + _gl_kill_after)) ] || return 0
    _gl_may_be_cut=1
    [ "$_gl_resume" -eq 0 ] && [ "$_gl_left" -ge $((2 * _gl_longest)) ] && _gl_has_half_left
}

_gl_has_half_left() {
    [ $((2 * $(date +%s))) -le $((_gl_arrived + gpulane_ends_at)) ]
}

# Asks for a new allocation, with no task in hand.
_gl_move_on() {
    echo "$gpulane_position idle" >"$_gl_claims/worker.$gpulane_unit"
    _gl_requeue
}

# Takes the workers that only wait out of the scheduler's queue. The first to run out of tasks does.
_gl_dismiss_idle_workers() {
    mkdir "$_gl_claims/all" 2>/dev/null || return 0
    _gl_other=0
    set --
    while [ "$_gl_other" -lt "$_gl_units" ]; do
        _gl_read_mark "$_gl_claims/worker.$_gl_other"
        [ -z "$_gl_is_idle" ] || [ "$_gl_other" -eq "$gpulane_unit" ] || set -- "$@" "$_gl_other"
        _gl_other=$((_gl_other + 1))
    done
    [ $# -eq 0 ] || (dismiss_units "$@") >/dev/null 2>&1
}

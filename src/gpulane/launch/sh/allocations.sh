# Ends a unit's allocation where its next attempt needs a new one.

# Whether a further attempt would get nearly all its time here. One that follows an early crash may
# be a tenth short, and at most five minutes, which spares it the queue. A worker's task may have no
# `time`, and then needs half the allocation.
_gl_has_room() {
    [ -n "$gpulane_ends_at" ] || return 0
    [ -n "${_gl_time-}" ] || { _gl_has_half_left; return; }
    _gl_slack=$((_gl_time / 10 < 300 ? _gl_time / 10 : 300))
    [ $((gpulane_ends_at - $(date +%s) + _gl_slack)) -ge "$_gl_time" ]
}

# Has the unit queued again. Fails if the scheduler won't do that.
_gl_requeue() {
    _gl_status_so_far=$gpulane_status gpulane_status=143
    new_allocation || { gpulane_status=$_gl_status_so_far; return 1; }
    _gl_has_left=1
}

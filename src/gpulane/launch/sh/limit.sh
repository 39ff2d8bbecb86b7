# The time limit: a signal after _gl_term_after seconds, SIGKILL _gl_kill_after seconds later. Both
# come earlier where the allocation would end first. A worker may have that end alone.

# The clock. It has a mark of its own, which its searches for the task's processes shed.
_gl_watch() {
    _gl_mark $((_gl_tree + 1))
    if [ -n "$gpulane_ends_at" ]; then
        _gl_left=$((gpulane_ends_at - $(date +%s) - _gl_kill_after))
        [ -n "${_gl_term_after-}" ] && [ "$_gl_left" -ge "$_gl_term_after" ] ||
            _gl_term_after=$((_gl_left > 0 ? _gl_left : 1))
    fi
    sleep $((_gl_term_after + ${_gl_clock_lag:-0})) || return
    gpulane_note timeout
    kill -s ALRM $$
    (_gl_mark 0; on_warning "$_gl_warning"; _gl_tell "$_gl_warning" "$_gl_warning_number")
    sleep "$_gl_kill_after"
    (_gl_mark 0; _gl_kill "$_gl_tree")
}

_gl_start_clock() {
    [ -n "${_gl_term_after-}$gpulane_ends_at" ] || return 0
    trap 'gpulane_timed_out=1 _gl_interrupted=1' ALRM
    _gl_watch 3>&- 4>&- </dev/null 2>/dev/null & # or it may report its own `sleep` as killed
    _gl_watcher=$!
}

_gl_stop_clock() {
    [ -n "${_gl_watcher-}" ] || return 0
    kill -s KILL "$_gl_watcher" 2>/dev/null
    wait "$_gl_watcher" 2>/dev/null
    _gl_kill $((_gl_tree + 1))
}

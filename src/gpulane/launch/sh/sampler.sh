# Starts and ends the sampler of use.sh under a scheduler. The embedded queue does so itself.

# Sets _gl_ticks to the CPU time of all the children that this launcher has waited for.
_gl_count_ticks() {
    read -r _gl_rest <"/proc/$$/stat" || return
    # shellcheck disable=SC2086
    set -- ${_gl_rest##*) }
    _gl_ticks=$((${14} + ${15}))
} 2>/dev/null

# A task that ends within half a second is never sampled. A spread attempt's nodes each have their own.
_gl_start_sampler() {
    _gl_sampler='' _gl_sampler_child=''
    [ -z "$_gl_spreads" ] || [ -n "$gpulane_is_node_share" ] || return 0
    _gl_count_ticks || return 0
    _gl_ticks_before=$_gl_ticks
    (
        # shellcheck disable=SC2086
        trap '' HUP INT TERM USR1 USR2 ${_gl_messages-} ${gpulane_stop_signals-}
        _gl_mark $((_gl_tree + 1))
        sleep 0.5 8>&- || sleep 1 8>&-
        _gl_watch_for_cancel
        _gl_sample $$ "${gpulane_node_rank:-0}"
    ) </dev/null >/dev/null 2>&1 3>&- 4>&- 5<&- 6<&- 7<&- 9<&- &
    _gl_sampler=$!
}

# Whether the attempt began less than this many hundredths of a second ago.
_gl_is_younger() {
    read -r _gl_uptime _gl_rest </proc/uptime &&
        [ $((${_gl_uptime%.*}${_gl_uptime#*.} - ${_gl_began%.*}${_gl_began#*.})) -lt "$1" ]
}

# Notes the CPU time of the command that has just ended, which includes what came after the last
# sample. Docker's and Podman's containers are no children of the launcher.
_gl_note_cpu_time() {
    case ${_gl_runtime-} in docker | podman) return 0 ;; esac
    [ -z "$_gl_sampler" ] || _gl_is_younger 50 || ! _gl_count_ticks ||
        gpulane_note cpu "${gpulane_node_rank:-0},$((_gl_ticks - _gl_ticks_before))"
} 2>/dev/null

# Beside a short task the sampler has one child, its `sleep`, so no search is needed.
_gl_stop_sampler() {
    [ -n "$_gl_sampler" ] || return 0
    read -r _gl_sampler_child <"/proc/$_gl_sampler/task/$_gl_sampler/children"
    # shellcheck disable=SC2086
    kill -s KILL "$_gl_sampler" $_gl_sampler_child
    wait "$_gl_sampler"
    [ -n "$_gl_sampler_child" ] && _gl_is_younger 50 || _gl_kill $((_gl_tree + 1))
} 2>/dev/null

# Lets single tasks of an array be cancelled. Each line of the round's list is `FIRST END`, for the
# tasks from FIRST up to, but without, END. launch/cancelling.py writes it.

gpulane_cancel_list=$_gl_dir/.cancelled.$_gl_round_number

# Whether the current task is on the list. It starts no process.
_gl_is_cancelled() {
    # Opening the folder makes an NFS client drop what it has cached of it.
    true <"${gpulane_cancel_list%/*}" && [ -e "$gpulane_cancel_list" ] || return 1
    while read -r _gl_span_first _gl_span_end; do
        [ "$gpulane_task" -ge "$_gl_span_first" ] && [ "$gpulane_task" -lt "$_gl_span_end" ] && return
    done <"$gpulane_cancel_list"
    return 1
} 2>/dev/null

# Ends the attempt's command once its task is on the list. The sampler starts it, so a short task
# has none, and it goes with the sampler.
_gl_watch_for_cancel() {
    (
        until _gl_is_cancelled; do sleep 2 || exit; done
        (_gl_mark 0; on_warning TERM; _gl_tell TERM)
        sleep "${_gl_kill_after:-$_gl_kill_delay}"
        (_gl_mark 0; _gl_kill "$_gl_tree")
    ) 8>&- &
}

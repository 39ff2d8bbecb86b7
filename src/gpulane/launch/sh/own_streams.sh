# For a native script whose scheduler has opened its input and output files: the command gets the
# launcher's own streams, and the logs get a copy of what arrives in those files.

exec 7<&0

# In place of the one in to_files.sh. Descriptors 5 and 6 read on from where the files end now.
_gl_open_logs() {
    _gl_log=$_gl_dir/tasks/$gpulane_task.$gpulane_attempt
    true >>"$_gl_log.out" && true >>"$_gl_log.err" || return
    exec 3>&1 4>&2 5</dev/null 6</dev/null
    _gl_own=/proc/$$/fd
    [ ! -f "$_gl_own/3" ] || [ ! -r "$_gl_own/3" ] || exec 5<"$_gl_own/3"
    # shellcheck disable=SC3013
    [ ! -f "$_gl_own/4" ] || [ ! -r "$_gl_own/4" ] || [ "$_gl_own/4" -ef "$_gl_own/3" ] ||
        exec 6<"$_gl_own/4"
    { cat <&5; cat <&6; } >/dev/null
}

_gl_copy_to_logs() {
    cat <&5 >>"$_gl_log.out"
    cat <&6 >>"$_gl_log.err"
} 2>/dev/null

_gl_start_copying() {
    (
        # shellcheck disable=SC2086
        trap '' HUP INT TERM $_gl_messages
        while sleep 0.5 && kill -s 0 $$; do _gl_copy_to_logs; done
    ) >/dev/null 2>&1 3>&- 4>&- &
    _gl_copier=$!
}

_gl_stop_copying() {
    kill -s KILL "$_gl_copier"
    wait "$_gl_copier"
    _gl_copy_to_logs
} 2>/dev/null

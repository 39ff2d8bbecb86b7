# For a native script whose scheduler has opened its input and output files: the command gets the
# launcher's own streams, and the logs get a copy of what arrives in those files.

exec 7<&0 3>&1 4>&2
command exec 2>>"$_gl_dir/scheduler.log"

# In place of the one in to_files.sh. Descriptors 5 and 6 read on from where the files end now.
_gl_open_logs() {
    _gl_log=$_gl_dir/tasks/$gpulane_task.$gpulane_attempt
    true >>"$_gl_log.out" && true >>"$_gl_log.err" || return
    exec 5</dev/null 6</dev/null
    _gl_own=/proc/$$/fd
    [ ! -f "$_gl_own/3" ] || [ ! -r "$_gl_own/3" ] || exec 5<"$_gl_own/3"
    # shellcheck disable=SC3013
    [ ! -f "$_gl_own/4" ] || [ ! -r "$_gl_own/4" ] || [ "$_gl_own/4" -ef "$_gl_own/3" ] ||
        exec 6<"$_gl_own/4"
    { cat <&5; cat <&6; } >/dev/null
}

# Whether the file on this descriptor has become shorter than what was read, as `>/dev/stderr` makes it.
_gl_has_shrunk() {
    read -r _gl_rest _gl_read <"/proc/self/fdinfo/$1" && [ "$_gl_read" -gt 0 ] &&
        [ "$(wc -c <"/proc/self/fd/$1")" -lt "$_gl_read" ]
}

_gl_copy_to_logs() {
    ! _gl_has_shrunk 5 || exec 5</proc/self/fd/5
    ! _gl_has_shrunk 6 || exec 6</proc/self/fd/6
    cat <&5 >>"$_gl_log.out"
    cat <&6 >>"$_gl_log.err"
}

# The copier goes on while its file is there. SIGCONT only wakes it.
_gl_start_copying() {
    _gl_copying=$_gl_dir/copying.$gpulane_task.$gpulane_attempt
    true >"$_gl_copying"
    (
        # shellcheck disable=SC2086
        trap '' HUP INT TERM $_gl_messages
        trap : CONT
        while [ -e "$_gl_copying" ] && kill -s 0 $$; do
            sleep 0.5 &
            wait $! || kill -s KILL $!
            _gl_copy_to_logs
        done
        _gl_copy_to_logs
    ) >/dev/null 2>&1 3>&- 4>&- &
    _gl_copier=$!
}

_gl_stop_copying() {
    rm -f "$_gl_copying" || kill -s KILL "$_gl_copier"
    kill -s CONT "$_gl_copier"
    wait "$_gl_copier"
} 2>/dev/null

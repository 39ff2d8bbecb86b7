# Keeps the size and the last part of each of the launcher's streams in a file, for tails.py.
# It works in the job's folder, where the launcher starts and stays.

_hook_copiers=''
_hook_lease_s=2700 # a job that is cut off from its schedd for longer has been given up anyway

# Sends the launcher's output and errors through a copier each, if the node has the tools.
keep_tails() {
    mkdir -p outgoing/tasks
    command -v tee >/dev/null && mkfifo .out .err || return 0
    copy_stream out &
    _hook_copiers=$!
    copy_stream err >&2 &
    _hook_copiers="$_hook_copiers $!"
    exec >.out 2>.err
}

# Argument: `out` or `err`.
copy_stream() {
    trap '' TERM HUP PIPE
    mkfifo ".$1.copy" ".$1.count"
    tail -c "$_hook_tail_bytes" <".$1.copy" >".$1.tail" &
    wc -c <".$1.count" >".$1.size" &
    tee ".$1.copy" ".$1.count" <".$1"
    wait
    cat ".$1.size" ".$1.tail" >".$1.kept" &&
        mv ".$1.kept" "outgoing/tasks/tail.$_hook_round.$gpulane_unit.$_hook_start.$1"
}

# Ends both streams, and waits until their tails are written.
# shellcheck disable=SC2086
finish_tails() {
    [ -n "$_hook_copiers" ] || return 0
    exec >&- 2>&-
    { sleep "$_hook_lease_s" && kill -s KILL $_hook_copiers; } &
    wait $_hook_copiers
    kill -s KILL $! || : # or it would outlive them, and their ids may be given out again
}

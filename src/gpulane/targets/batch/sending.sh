# Submits a round's parts in the job's folder. The caller sets _gpulane_receipt and _gpulane_busy,
# which name files, _gpulane_stall, and _gpulane_from, where the submit command runs. It defines
# `only_id`, which filters that command's output. The command passes on its environment, so these
# names can't be a user's.
# shellcheck disable=SC2154

finish() {
    rm -f "$_gpulane_busy"
    cat "$_gpulane_receipt"
    exit "$1"
}

fail() {
    printf '%s\n' "$_gpulane_said" >&2
    finish 1
}

# Ends a process and its descendants, since a site may wrap its submit command in a script.
end_tree() {
    children=$(ps -A -o ppid= -o pid= | awk -v parent="$1" '$1 == parent { print $2 }')
    kill "$1"
    for child in $children; do end_tree "$child"; done
}

# Runs a command, and ends it if it says `stall`: it would wait for room, maybe for minutes.
without_waiting() {
    sh -c 'echo $$; exec "$@"' sh "$@" 2>&1 | {
        read -r pid
        while IFS= read -r line || [ -n "$line" ]; do
            printf '%s\n' "$line"
            [ -z "$_gpulane_stall" ] || case $line in *"$_gpulane_stall"*) end_tree "$pid" 2>/dev/null ;; esac
        done
    }
}

# Submits one part. The empty line tells a client that waits for many parts that all is well.
send() {
    : >"$_gpulane_busy"
    _gpulane_said=$(cd "$_gpulane_from" 2>&1 && without_waiting "$@" 2>/dev/null)
    _gpulane_id=$(printf '%s\n' "$_gpulane_said" | only_id)
    [ -n "$_gpulane_id" ] || fail
    echo "$_gpulane_id" >>"$_gpulane_receipt"
    _gpulane_ids=${_gpulane_ids:+$_gpulane_ids,}$_gpulane_id
    echo 2>/dev/null
}

release() {
    _gpulane_said=$("$@" 2>&1) || fail
}

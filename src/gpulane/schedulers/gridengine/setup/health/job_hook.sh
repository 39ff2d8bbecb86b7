# The prolog and the epilog of the GPU queues. Its arguments are which of them it is, a note for
# gpulane, and the site's own command, which runs first and whose failure it passes on.

_gpulane_hook=$1
shift 2
_gpulane_began=$(/bin/date +%s)
"$@"
_gpulane_code=$?

# Grid Engine gives the job's cards to no other while this waits. The argument says for what.
_gpulane_await() {
    /usr/bin/env -i PATH=/usr/local/bin:/usr/bin:/bin "$_gpulane_check" "await-$1" \
        "$_gpulane_began" "${SGE_JOB_SPOOL_DIR-}" </dev/null >/dev/null 2>&1
}

_gpulane_has_drain() { /bin/grep -qs '^gpulane health' "$1"; }
_gpulane_setting() { /bin/sed -n "/^$1=/{s///p;q;}" "$SGE_JOB_SPOOL_DIR/config" 2>/dev/null; }

if ! _gpulane_has_drain "$_gpulane_record"; then
    [ "$_gpulane_hook" = prolog ] || _gpulane_await check
elif [ -n "$(_gpulane_setting qrsh_control_port)" ]; then
    # Nothing waits here, as qrsh exits with 0 if it finds its job running and has no connection.
    [ "$_gpulane_hook$_gpulane_code" = prolog0 ] || exit "$_gpulane_code"
    # Our starter method refuses qrsh's command, and can say why. Grid Engine runs none for a login.
    [ "$(_gpulane_setting script_file)" = QRSH ] &&
        /bin/grep -qs '^_gpulane_record=/' "$(_gpulane_setting starter_method)" || exit 99
elif [ "$_gpulane_hook" = epilog ]; then
    _gpulane_await check
elif [ "$_gpulane_code" -eq 0 ]; then
    echo "gpulane: the GPU health check has drained ${HOSTNAME:-this host}, so the job has not" \
        "started there. It goes back to the queue, where only a job without -now y can wait" >&2
    if [ "${RESTARTED:-0}" != 0 ] && _gpulane_has_drain "$_gpulane_reported"; then
        _gpulane_await return # no quota stops a reservation's job, so it would be back at once
    else
        _gpulane_await check # the qmaster hasn't heard yet, or forgot while the host was down
    fi
    exit 99
fi
exit "$_gpulane_code"

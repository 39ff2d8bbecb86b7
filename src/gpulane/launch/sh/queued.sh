# Started by the embedded queue, which has chosen the GPUs and does the retrying.
# Arguments: DEVICES UUIDS NAME. Its input has a line for each attempt to run on those GPUs, and
# its output reports each end. Staying for the next task halves the cost of a short one.

# Whether a retry will surely follow, in the folder as it is.
_gl_goes_on_here() {
    [ "$_gl_retries" -gt 0 ] && [ -z "$gpulane_stopping" ] || return 1
    case $gpulane_timed_out:$gpulane_code:$_gl_resume in :0:* | 1:*:[1-9]*) return 1 ;; esac
    (
        _gl_current=$gpulane_attempt
        _gl_select "$gpulane_position"
        [ $((_gl_current - gpulane_attempt)) -lt "$_gl_retries" ]
    )
}

# Runs the attempt's command, and gives its exit code. direct.sh has a quicker way for some jobs.
_gl_run() {
    (exec 6>&- 7<&-; _gl_start)
} 2>/dev/null

_gl_choose_way() { :; }

_gl_main() {
    before_unit "$@"
    _gl_open_record queue
    trap _gl_close_door EXIT
    trap 'gpulane_stopping=1' TERM INT HUP
    _gl_devices=$1 _gl_uuids=$2
    case $_gl_devices in *,*) _gl_choose_port "" check ;; *) _gl_choose_port "" "" ;; esac
    exec 7<&0 6>&1 </dev/null >&2
    _gl_choose_way
    while read -r gpulane_position _gl_number _gl_tree <&7; do
        _gl_select "$gpulane_position"
        gpulane_attempt=$_gl_number gpulane_timed_out='' gpulane_problem=''
        if ! { _gl_open_logs && gpulane_note start; }; then exit; fi
        _gl_before
        gpulane_code=143
        if [ -z "$gpulane_stopping" ]; then
            _gl_run
            gpulane_code=$?
        fi
        _gl_linger
        _gl_remove_stand_ins
        _gl_after
        gpulane_note exit "$gpulane_code"
        [ -z "$gpulane_stopping" ] || exit
        echo "$$ $gpulane_code" >&6
    done
}

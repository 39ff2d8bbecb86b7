# For a native file on its own scheduler: the task sees the GPUs as the scheduler left them. This
# only notes which they are. It fails a task that asked for a GPU and surely has none, or that has
# one which a flag rules out.

_gl_with_gpus() {
    _gl_devices='' _gl_uuids='' gpulane_host=${gpulane_host:-$(uname -n)}
    _gl_offered=$(offered_gpus | tr -s ' ' , | sed 's/CUDA//g')
    [ -z "$gpulane_problem" ] || { "$1"; return; }
    if [ "$_gl_gpus" -gt 0 ] || [ -n "$_gl_offered" ]; then _gl_note_given; fi
    # /dev/kfd shows AMD's cards, of which nvidia-smi knows nothing.
    if [ "$_gl_gpus" -eq 0 ] || [ -e /dev/kfd ]; then gpulane_problem=''; fi
    "$1"
}

_gl_note_given() {
    if ! command -v nvidia-smi >/dev/null; then
        for _gl_device in /dev/nvidia[0-9]* /dev/dxg /dev/dri/render*; do
            [ ! -e "$_gl_device" ] || return 0
        done
        [ -n "$_gl_offered" ] ||
            gpulane_problem="the task asked for a GPU, but got none on $gpulane_host, which has no nvidia-smi"
    elif _gl_read_cards && _gl_check_cuda; then
        # shellcheck disable=SC2046
        set -- $(_gl_fitting)
        _gl_least=$(printf %s "${_gl_offered:-one}" | tr , ' ' | wc -w)
        if [ -n "$_gl_has_terms" ] && [ $# -lt "$_gl_least" ]; then
            gpulane_problem="the task needs $_gl_need, but only $# of those that it got on"
            gpulane_problem="$gpulane_problem $gpulane_host fit (offered: ${_gl_offered:-all})"
        elif [ $# -eq 0 ] && [ -n "${CUDA_VISIBLE_DEVICES-}" ]; then
            gpulane_problem="the task asked for a GPU, but $gpulane_host has none of those that it got"
            gpulane_problem="$gpulane_problem (offered: $_gl_offered)"
        elif [ -n "$_gl_offered" ] || [ $# -eq "$_gl_gpus" ]; then
            _gl_use_cards "$@"
        fi
    fi
}

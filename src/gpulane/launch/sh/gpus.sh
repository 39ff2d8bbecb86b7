# The GPU hand-over on a cluster: from what the scheduler offers to exactly what the task asked for.

# Sets _gl_lock to a card's lock file, and makes that. The embedded queue locks the same files.
_gl_lock_file() {
    _gl_lock=/tmp
    case $(ls -Ld /run/lock 2>/dev/null) in drwxrwxrwt*) _gl_lock=/run/lock ;; esac
    _gl_lock=${GPULANE_LOCK_DIR:-$_gl_lock}/gpulane-$(printf %s "${1#*=}" | tr / _).lock
    [ -e "$_gl_lock" ] || (umask 022; set -C; : >"$_gl_lock") 2>/dev/null
    [ -f "$_gl_lock" ] && [ -r "$_gl_lock" ]
}

# Locks enough free cards, and runs $_gl_next with them. Arguments: the cards held so far, then
# those to try. Each level of the recursion keeps one lock open, since sh can't name more than nine
# descriptors.
_gl_claim() {
    if [ "$(printf %s "$1" | wc -w)" -eq "$_gl_gpus" ]; then
        # shellcheck disable=SC2086
        _gl_use_cards $1
        "$_gl_next" 9<&-
        return 0
    fi
    while [ $# -gt 1 ]; do
        _gl_held=$1 _gl_card=$2
        shift 2
        set -- "$_gl_held" "$@"
        case $_gl_busy in *"${_gl_card#*=}"*) continue ;; esac
        _gl_lock_file "$_gl_card" || continue
        {
            flock -n 9 || continue
            shift
            _gl_claim "$_gl_held $_gl_card" "$@"
            return
        } 9<"$_gl_lock"
    done
    return 1
}

# As `_gl_claim`, and waits a while for cards that other programs hold.
_gl_claim_patiently() {
    _gl_deadline=$(($(date +%s) + _gl_patience))
    while [ -z "$gpulane_stopping" ]; do
        _gl_busy=$(gpulane_nvidia_smi --query-compute-apps=gpu_uuid --format=csv,noheader)
        _gl_claim '' "$@" && return 0
        [ "$(date +%s)" -lt "$_gl_deadline" ] || break
        # Unequal pauses part two claimants that each hold half of what they need.
        sleep "0.$(($$ % 7 + 2))" 2>/dev/null || sleep 1
    done
    gpulane_problem="the task needs $_gl_need, but other programs hold the cards on $gpulane_host"
    return 1
}

# Runs its argument once, with the GPUs set or with gpulane_problem saying why there are none.
_gl_with_gpus() {
    _gl_next=$1 _gl_devices='' _gl_uuids='' gpulane_host=${gpulane_host:-$(uname -n)}
    [ -z "$gpulane_problem" ] || { "$_gl_next"; return; }
    _gl_offered=$(offered_gpus | tr -s ' ' , | sed 's/CUDA//g')
    if ! command -v nvidia-smi >/dev/null; then
        # shellcheck disable=SC2046
        set -- $(printf %s "$_gl_offered" | tr , '\n' | grep -E '^([0-9]{1,3}$|GPU-|MIG-)' | sed 's/.*/&=&/')
        [ $# -ge "$_gl_gpus" ] ||
            gpulane_problem="the task needs $_gl_need, but got $# on $gpulane_host, which has no nvidia-smi"
    elif _gl_read_cards && _gl_check_cuda; then
        # shellcheck disable=SC2046
        set -- $(_gl_fitting)
        if [ $# -lt "$_gl_gpus" ]; then
            _gl_present=$(printf '%s\n' "$_gl_table" | cut -d , -f 5 | sed 's/^ //' | paste -s -d , -)
            gpulane_problem="the task needs $_gl_need, but $# of those that it got on $gpulane_host"
            gpulane_problem="$gpulane_problem fit (offered: ${_gl_offered:-all}; present: $_gl_present)"
        elif [ -z "$_gl_offered" ] && command -v flock >/dev/null; then
            _gl_claim_patiently "$@" && return
        elif [ -z "$_gl_offered" ] && [ $# -gt "$_gl_gpus" ]; then
            gpulane_problem="the scheduler assigned no GPU on $gpulane_host, and claiming one needs flock"
        fi
    fi
    # shellcheck disable=SC2046
    [ -n "$gpulane_problem" ] || _gl_use_cards $(printf '%s\n' "$@" | head -n "$_gl_gpus")
    "$_gl_next"
}

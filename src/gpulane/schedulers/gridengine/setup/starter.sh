# The starter method of the queues on a GPU host. It runs as the job's user, tells the job which
# GPUs are its own, and then starts it as Grid Engine would have. Names that last until then
# start with _gpulane_, to be none of the job's own variables.

job_config() { sed -n "s/^$1=//p" "$SGE_JOB_SPOOL_DIR/config" 2>/dev/null | head -n 1; }

give_up() {
    echo "${0##*/}: $*" >&2
    exit 100 # the job is kept, in the error state
}

# Sets `wanted` to the number of GPUs that Grid Engine has counted for this job on this host.
count_wanted() {
    local tries job='' asked='' times=1
    for tries in {1..30}; do
        [ -n "$_gpulane_resource" ] || break
        job=$(PATH=${SGE_BINARY_PATH:-}:/usr/local/bin:/usr/bin:/bin SGE_SINGLE_LINE=1 \
            qstat -j "$JOB_ID" 2>&1) && break
        [ "$tries" -lt 30 ] || give_up "can't learn this job's request: $job"
        sleep 2
    done
    asked=$(sed -n '/^hard.resource_list:/{s/$/,/;s/[ 	]/,/g;p;q;}' <<<"$job" |
        sed -n "s/.*,$_gpulane_resource=\([^,]*\),.*/\1/p")
    [ "${asked^^}" != TRUE ] || asked=1
    [ "$_gpulane_per" = job ] || times=${slots:-${NSLOTS:-1}}
    # Shares such as 0.333333 for each of three slots make a whole GPU.
    wanted=$(LC_ALL=C awk -v each="${asked:-$_gpulane_default}" -v times="$times" \
        'BEGIN { print int(each * times + 0.001) }')
}

# Sets `devices` to what CUDA calls each GPU: its number, or its UUID on a host that has slices.
list_devices() {
    local device listing=''
    if [ "$_gpulane_slices" = yes ]; then
        listing=$(PATH=$PATH:/usr/local/bin timeout 60 nvidia-smi -L 2>&1)
        [[ $listing = *UUID:* ]] || give_up "can't list the GPUs of $HOSTNAME: $listing"
    fi
    if [[ $listing = *'UUID: MIG-'* ]]; then # a card that is cut is followed by its slices
        mapfile -t devices < <(sed -n 's/.*(UUID: \(.*\))$/\1/p' <<<"$listing" |
            awk '/^MIG/ { card = ""; print; next } card { print card } { card = $0 }
                END { if (card) print card }')
    else
        for device in /dev/nvidia[0-9]*; do [ ! -e "$device" ] || devices+=("${#devices[@]}"); done
    fi
}

# The locks are open files, so the kernel lets go of them however the job ends.
lock_devices() {
    local folder=/tmp tries index name lock file
    [ ! -k /run/lock ] || folder=/run/lock
    for tries in {1..120}; do
        for index in "${!devices[@]}"; do
            [ "${#held[@]}" -lt "$wanted" ] || break
            name=${devices[index]//\//_}
            [[ $name = *-* ]] || name=gpu$name
            file=$folder/gridengine-$name.lock
            [ -e "$file" ] || (umask 022 && set -C && : >"$file") 2>/dev/null
            [[ -z ${held[index]:-} && -f $file && -r $file ]] || continue
            exec {lock}<"$file"
            if flock --exclusive -n "$lock"; then held[index]=$lock; else exec {lock}<&-; fi
        done
        [ "${#held[@]}" -lt "$wanted" ] || return 0
        sleep 0.5
    done
    give_up "the job needs $wanted GPUs, and only ${#held[@]} are free on $HOSTNAME"
}

# A watcher keeps the locks: the job could close them too early, or leak them to a daemon.
hand_locks_over() {
    local lock
    (
        trap '' HUP INT TERM USR1 USR2 XCPU
        tail --pid=$$ -s 0.2 -f /dev/null &
    ) </dev/null >/dev/null 2>&1
    for lock in "${held[@]}"; do exec {lock}<&-; done
}

# The prolog leaves this to the starter, as what a prolog says doesn't reach qrsh. The tasks of a
# parallel job have no prolog, and go on.
refuse_qrsh_if_drained() {
    local PATH=/usr/bin:/bin
    grep -qs '^gpulane health' "$_gpulane_record" && [ "$(job_config script_file)" = QRSH ] &&
        [[ $(job_config prolog) = */gpulane-job-hook* ]] || return 0
    echo "gpulane: the GPU health check has drained $HOSTNAME, so the job has not started." \
        "Try again later, or now with -l h='!$HOSTNAME'" >&2
    exit 1
}

assign_devices() {
    local PATH=/usr/bin:/bin granted=SGE_HGR_${_gpulane_resource//[.-]/_} held=() devices=()
    local wanted slots index
    # For a plain consumable, newer releases put the amount in this variable.
    [ "$_gpulane_rsmap" = yes ] && _gpulane_devices=${!granted:-} || _gpulane_devices=''
    if [ -z "$_gpulane_devices" ] && [[ " $_gpulane_queue " = *" ${QUEUE:-?} "* ]]; then
        slots=$(job_config host_slots)
        count_wanted
        if [ "$wanted" -gt 0 ]; then
            list_devices
            lock_devices
            hand_locks_over
        fi
        for index in "${!held[@]}"; do _gpulane_devices+=${_gpulane_devices:+ }${devices[index]}; done
    fi
    _gpulane_is_binary=$(job_config handle_as_binary)
    _gpulane_has_no_shell=$(job_config no_shell)
    _gpulane_script=$(job_config script_file)
}

start_job() {
    local _gpulane_shell=${SGE_STARTER_SHELL_PATH:-/bin/sh} _gpulane_login=()
    [ "${SGE_STARTER_USE_LOGIN_SHELL:-}" != true ] || _gpulane_login=(-a "-${_gpulane_shell##*/}")
    case $_gpulane_has_no_shell:$_gpulane_is_binary:$_gpulane_script:${SGE_STARTER_SHELL_START_MODE:-} in
    1:*) exec "$@" ;;
    *:QRSH:* | *:QLOGIN:* | *:QRLOGIN:*) exec "$_gpulane_shell" -c "$*" ;;
    *:1:*) exec "${_gpulane_login[@]}" "$_gpulane_shell" -c "$*" ;;
    *:posix_compliant) exec "${_gpulane_login[@]}" "$_gpulane_shell" "$@" ;;
    *:script_from_stdin) exec "${_gpulane_login[@]}" "$_gpulane_shell" -s -- "${@:2}" <"$1" ;;
    *) exec "$@" ;;
    esac
}

[ -z "$_gpulane_record" ] || refuse_qrsh_if_drained
assign_devices
export CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=${_gpulane_devices// /,}
export NVIDIA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-none}
start_job "$@"

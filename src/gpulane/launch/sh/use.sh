# The sampler: notes what an attempt takes of its node, from beside its command. It bears the odd
# mark after the task's, and nothing ever waits for one of its samples.

# Samples until it is killed or the launcher has gone. Call it in a subshell that has its mark.
# Arguments: the launcher's process id, and the node's rank.
_gl_sample() {
    _gl_launcher=$1 _gl_rank=$2 _gl_map=smaps_rollup
    export LC_ALL=C
    [ -e "/proc/self/$_gl_map" ] || _gl_map=smaps # before Linux 4.14
    # Apart from the rest, since nvidia-smi may hang.
    [ -z "$_gl_samples_gpus" ] || [ -z "$_gl_uuids" ] || _gl_follow gpu_use _gl_read_gpus &
    _gl_follow use _gl_read_processes
    (_gl_mark 0; _gl_kill $((_gl_tree + 1)))
}

# Passes reading after reading through use.awk. Arguments: the notes' key, and the function that reads.
_gl_follow() {
    _gl_state='' _gl_noted=''
    while [ -e "/proc/$_gl_launcher/root" ]; do # which a process that has ended lacks
        _gl_state=$(exec 8>&-; { printf '%s\n' "$_gl_state"; "$2"; cat /proc/uptime; } |
            awk -v key="$1" -v cards="$_gl_uuids" \
                -v shares="$_gl_shares_gpus${gpulane_gpus_are_shared-}" "$_gl_use_awk")
        _gl_said=${_gl_state%%"$_gl_newline"*} _gl_said=${_gl_said#pause }
        case ${_gl_said#* } in
            '' | "$_gl_noted") ;;
            *) _gl_noted=${_gl_said#* }; gpulane_note "$1" "$_gl_rank,$_gl_noted" ;;
        esac
        sleep "${_gl_said% *}" 8>&- || sleep 2 8>&- || return
    done
}

# Prints the ids of the task's processes. Those in Docker have the mark that engine.sh gives them.
_gl_sampled() {
    grep -lsa -E "^Max file locks +($_gl_tree|$((_gl_tree % 1000000000000000000))) |GPULANE_MARK=$_gl_tree" \
        /proc/[0-9]*/limits /proc/[0-9]*/environ | sed "s,^/proc/,,; s,/.*,,; /^${_gl_lane:-0}\$/d" | sort -un
}

# Prints the processes' times and memory. Their sizes come twice, to show which have let go meanwhile.
_gl_read_processes() {
    _gl_sizes='' _gl_maps='' _gl_times=''
    for _gl_pid in $(_gl_sampled); do
        _gl_times="$_gl_times /proc/$_gl_pid/stat" _gl_sizes="$_gl_sizes /proc/$_gl_pid/status"
        _gl_maps="$_gl_maps /proc/$_gl_pid/$_gl_map"
    done
    # shellcheck disable=SC2086
    grep -sa -E '^([0-9]+ \(|VmPeak:|VmHWM:|VmRSS:|Pss:)' /dev/null $_gl_times $_gl_sizes $_gl_maps $_gl_sizes
    printf 'space_limit '
    # shellcheck disable=SC3045
    ulimit -v
    read -r _gl_rest </proc/self/stat && echo "cost $_gl_rest"
}

_gl_ask_driver() {
    nvidia-smi "$@"
}

# Prints the cards' figures, and each process on them with whose it is. An id that isn't here is
# of another namespace: the driver gives those of the host.
_gl_read_gpus() {
    set -- --format=csv,noheader,nounits
    case $_gl_uuids in *MIG-*) ;; *) set -- "--id=$_gl_uuids" "$@" ;; esac
    _gl_apps=$(_gl_ask_driver --query-compute-apps=gpu_uuid,pid,used_memory "$@")
    _gl_own=" $(_gl_sampled | tr '\n' ' ')"
    [ "$_gl_own" != ' ' ] || return 0
    printf '%s\n' "$_gl_apps" | while IFS=', ' read -r _gl_card _gl_pid _gl_mib; do
        case $_gl_own in
            *" $_gl_pid "*) _gl_whose=own ;;
            *) [ -e "/proc/$_gl_pid" ] && _gl_whose=other || _gl_whose=unseen ;;
        esac
        echo "$_gl_whose $_gl_card $_gl_mib"
    done
    _gl_ask_driver --query-gpu=uuid,memory.used,utilization.gpu "$@" | sed 's/ //g; s/,/ /g; s/^/card /'
}

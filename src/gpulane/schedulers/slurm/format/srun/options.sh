# Reads srun's options. The ranks inherit this shell's variables, so its own all start with _s_.

# Each long option, then `:` if it takes a value, `::` if it may have one or `=` if it has none, and
# then its letter. They are those of Slurm 17 to 26, and of Pyxis.
_s_options="accel-bind: account:A acctg-freq: async= bb: bbf: bcast:: bcast-exclude: begin:b
chdir:D checkpoint: checkpoint-dir: cluster: cluster-constraint: clusters:M comment: compress::
consolidate-segments= constraint:C container: container-entrypoint= container-entrypoint-log=
container-env: container-id: container-image: container-mount-home= container-mounts:
container-name: container-readonly= container-remap-root= container-save: container-unshare:
container-workdir: container-writable= context: contiguous= core-spec:S cores-per-socket: cpu-bind:
cpu_bind: cpu-freq: cpus-per-gpu: cpus-per-task:c deadline: debugger-test= delay-boot: dependency:d
disable-status=X distribution:m epilog: error:e exact= exclude:x exclusive:: export:
external-launcher:: extra: extra-node-info:B gid: gpu-bind: gpu-freq: gpus:G gpus-per-node:
gpus-per-socket: gpus-per-task: gres: gres-flags: help=h het-group: hint: hold=H ignore-signals:
immediate::I input:i interactive= job-name:J jobid: kill-on-bad-exit::K label=l licenses:L
mail-type: mail-user: mcs-label: mem: mem-bind: mem_bind: mem-per-cpu: mem-per-gpu: mem-update:
mincpus: mpi: msg-timeout: multi-prog= network: nice:: no-allocate=Z no-container-entrypoint=
no-container-mount-home= no-container-remap-root= no-kill::k nodefile:F nodelist:w nodes:N ntasks:n
ntasks-per-core: ntasks-per-gpu: ntasks-per-node: ntasks-per-socket: ntasks-per-tres:
oom-kill-step:: open-mode: output:o overcommit=O overlap:: oversubscribe=s pack-group: parsable=
partition:p power: prefer: preserve-env=E priority: profile: prolog: propagate:: pty:: qos:q quiet=Q
quit-on-interrupt= reboot= relative:r reservation: resources: restart-dir: resv-ports:: runtime:
segment: send-libs:: signal: slurmd-debug: sockets-per-node: spread-job= spread-segments= stepmgr=
switches: task-epilog: task-prolog: tasks-per-node: test-only= thread-spec: threads:T
threads-per-core: time:t time-min: tmp: treewidth: tres-bind: tres-per-task: uid: unbuffered=u usage=
use-min-nodes= verbose=v version=V wait:W wait-for-children= wckey: whole= x11::"

_s_say() {
    printf "srun: %s\n" "$1" >&2
}

# Arguments: the exit code and the message.
_s_fail() {
    _s_say "$2"
    exit "$1"
}

# Sets _s_number to the option's value without leading zeros. Argument: the least that it may be.
_s_whole() {
    _s_number=${_s_value#"${_s_value%%[!0]*}"}
    case $_s_value in "" | *[!0-9]*) _s_number=-1 ;; esac
    [ "${_s_number:=0}" -ge "$1" ] ||
        _s_fail 1 "error: Invalid numeric value \"$_s_value\" for --$_s_name."
}

# Sets _s_number to the GPUs in a list such as gpu:a100:2,mps:50, or to nothing if it names none.
_s_count_gpus() {
    _s_number="" _s_rest=$1,
    while _s_item=${_s_rest%%,*}; [ -n "$_s_rest" ]; do
        _s_rest=${_s_rest#*,} _s_item=${_s_item#gres[/:]}
        case $_s_item in
            none) _s_number=0 ;;
            shard* | mps*) _s_overlap=1 ;;
            gpu | gpu[:=]*)
                case ${_s_item##*[:=]} in "" | *[!0-9]*) _s_item=1 ;; esac
                _s_number=$((${_s_number:-0} + ${_s_item##*[:=]})) ;;
        esac
    done
}

# Takes in the option _s_name with _s_value. The others change nothing on one node.
_s_take() {
    case $_s_name in
        ntasks) _s_whole 1; _s_ranks=$_s_number ;;
        ntasks-per-node | tasks-per-node) _s_whole 1; _s_per_node=$_s_number ;;
        ntasks-per-gpu | ntasks-per-tres) _s_whole 1; _s_per_gpu=$_s_number ;;
        nodes) _s_value=${_s_value%%[-,]*}; _s_whole 0; _s_nodes=$_s_number ;;
        cpus-per-task) _s_whole 1; export SLURM_CPUS_PER_TASK="$_s_number" ;;
        gres) _s_count_gpus "$_s_value"; _s_gpus=${_s_number:-$_s_gpus} ;;
        gpus | gpus-per-node | gpus-per-socket | gpus-per-task)
            _s_count_gpus "gpu:$(printf %s "$_s_value" | sed "s/,/,gpu:/g")"
            case $_s_name in *task) _s_per_rank=$_s_number ;; *) _s_gpus=$_s_number ;; esac ;;
        tres-per-task)
            _s_count_gpus "$_s_value"; _s_per_rank=${_s_number:-$_s_per_rank}
            case ,$_s_value in *,cpu[=:]*)
                _s_value=${_s_value#*cpu[=:]}; export SLURM_CPUS_PER_TASK="${_s_value%%,*}" ;;
            esac ;;
        gpu-bind) _s_bind=${_s_value#verbose,} ;;
        tres-bind)
            case +$_s_value in *[+/]gpu:*)
                _s_bind=${_s_value#*gpu:}; _s_bind=${_s_bind%%+*}; _s_bind=${_s_bind#verbose,} ;;
            esac ;;
        overlap) _s_overlap=1 ;;
        immediate) _s_patience=${_s_value:-1} ;;
        chdir) _s_folder=$_s_value ;;
        container-workdir) [ ! -d "$_s_value" ] || _s_folder=$_s_value ;;
        export) _s_export=$_s_value ;;
        preserve-env) _s_preserves=1 ;;
        job-name) export SLURM_JOB_NAME="$_s_value" ;;
        input) _s_input=$_s_value ;;
        output) _s_output=$_s_value ;;
        error) _s_error=$_s_value ;;
        open-mode) _s_open_mode=$_s_value ;;
        label) [ "$_s_value" = 0 ] || _s_labels=1 ;;
        kill-on-bad-exit) _s_kills=${_s_value:-1} ;;
        wait) _s_whole 0; _s_wait=$_s_number ;;
        time) _s_time=$_s_value ;;
        multi-prog) _s_is_multi=1 ;;
        prolog) _s_prolog=${_s_value#none} ;;
        epilog) _s_epilog=${_s_value#none} ;;
        task-prolog) _s_task_prolog=$_s_value ;;
        task-epilog) _s_task_epilog=$_s_value ;;
        test-only) _s_is_test=1 ;;
        help | usage | version) echo "gpulane's stand-in for srun, which starts ranks on this node"; exit ;;
    esac
}

# Takes in the options that variables give, as pairs of an option and a value.
_s_take_variables() {
    while [ $# -gt 0 ]; do
        _s_name=$1 _s_value=$2
        [ -z "$2" ] || _s_take
        shift 2
    done
}

# Sets _s_entry to the long option that a word names or begins, or to nothing.
_s_find() {
    _s_entry="" _s_matches=0
    for _s_item in $_s_options; do
        case $_s_item in
            "$1"[:=]*) _s_entry=$_s_item; return ;;
            "$1"*) _s_entry=$_s_item _s_matches=$((_s_matches + 1)) ;;
        esac
    done
    [ "$_s_matches" -le 1 ] || _s_fail 255 "option '--$1' is ambiguous"
}

# Reads one long option. Arguments: it and the words after it. Sets _s_used to how many it took.
_s_long() {
    _s_word=${1#--} _s_value=""
    _s_find "${_s_word%%=*}"
    _s_name=${_s_entry%%[:=]*} _s_sign=""
    case $_s_word in *=*) _s_sign=+ ;; esac
    case $_s_sign$_s_entry in
        +) _s_say "warning: ignoring $1, which may be a site's own option" ;;
        "") _s_fail 255 "unrecognized option '$1'" ;;
        +*=*) _s_fail 255 "option '--$_s_name' doesn't allow an argument" ;;
        +*) _s_value=${_s_word#*=} ;;
        *::* | *=*) ;;
        *)
            [ $# -gt 1 ] || _s_fail 255 "option '--$_s_name' requires an argument"
            _s_value=$2 _s_used=2 ;;
    esac
    _s_take
}

# As _s_long, for a word of letters such as -lun2.
_s_short() {
    _s_word=${1#-}
    while [ -n "$_s_word" ]; do
        _s_letter=${_s_word%"${_s_word#?}"} _s_word=${_s_word#?} _s_entry="" _s_value=""
        for _s_item in $_s_options; do
            case $_s_item in *[:=]"$_s_letter") [ "$_s_letter" = : ] || _s_entry=$_s_item ;; esac
        done
        case $_s_entry${_s_word:++} in
            "" | +) _s_fail 255 "invalid option -- '$_s_letter'" ;;
            *=*) ;;
            *::* | *+) _s_value=$_s_word _s_word="" ;;
            *)
                [ $# -gt 1 ] || _s_fail 255 "option requires an argument -- '$_s_letter'"
                _s_value=$2 _s_used=2 ;;
        esac
        _s_name=${_s_entry%%[:=]*}
        _s_take
    done
}

# Reads the variables and then the arguments. Sets _s_skipped to the words before the command.
_s_read_options() {
    _s_nodes=${SLURM_JOB_NUM_NODES:-1} _s_kills=0 _s_wait=0 _s_skipped=0
    _s_take_variables ntasks "${SLURM_NTASKS-}" ntasks-per-gpu "${SLURM_NTASKS_PER_GPU-}" \
        gres "${SLURM_STEP_GRES-${SLURM_GRES-}}" gpus-per-task "${SLURM_GPUS_PER_TASK-}" \
        gpu-bind "${SLURM_GPU_BIND-}" tres-bind "${SLURM_TRES_BIND-}" wait "${SLURM_WAIT-}" \
        cpus-per-task "${SRUN_CPUS_PER_TASK-}" export "${SRUN_EXPORT_ENV-${SLURM_EXPORT_ENV-}}" \
        kill-on-bad-exit "${SLURM_KILL_BAD_EXIT-}" label "${SLURM_LABELIO-}" \
        overlap "${SLURM_OVERLAP-}${SLURM_STEPID-}" open-mode "${SLURM_OPEN_MODE-}" \
        input "${SRUN_INPUT-}" output "${SRUN_OUTPUT-}" error "${SRUN_ERROR-}"
    while [ $# -gt 0 ]; do
        _s_used=1
        case $1 in
            --) _s_skipped=$((_s_skipped + 1)); break ;;
            --*) _s_long "$@" ;;
            -?*) _s_short "$@" ;;
            *) break ;;
        esac
        shift "$_s_used"
        _s_skipped=$((_s_skipped + _s_used))
    done
}

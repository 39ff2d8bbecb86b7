# Decides a step's ranks and GPUs. The steps of a job keep their claims in the folder _s_state.

_s_pause() {
    sleep "$1" 2>/dev/null || sleep 1
}

# Prints the items of a list at these places, counted from 0. Both have commas between.
_s_pick() {
    _s_list=$1 awk -v places="$2" 'BEGIN {
        split(ENVIRON["_s_list"], item, ",")
        for (i = 1; i <= split(places, place, ","); i++) printf "%s%s", (i > 1 ? "," : ""), item[place[i] + 1]
    }'
}

# Sets _s_ranks, and _s_gpus of the job's _s_job_gpus. Argument: the command's first word.
_s_size_step() {
    _s_job_gpus=${SLURM_GPUS_ON_NODE:-0}
    [ -z "${SLURM_JOB_GPUS-}" ] || _s_job_gpus=$(echo "$SLURM_JOB_GPUS" | awk -F , "{ print NF }")
    [ "$_s_nodes" -le "${SLURM_JOB_NUM_NODES:-1}" ] ||
        _s_fail 1 "error: Only allocated ${SLURM_JOB_NUM_NODES:-1} nodes asked for $_s_nodes"
    if [ "$_s_nodes" -gt 1 ]; then
        _s_say "warning: outside Slurm only this node's ranks are started"
        _s_ranks=${_s_ranks:+$(((_s_ranks + _s_nodes - 1) / _s_nodes))}
    fi
    if [ -n "$_s_ranks" ]; then :
    elif [ -n "$_s_per_node" ]; then _s_ranks=$_s_per_node
    elif [ -n "$_s_per_gpu" ]; then _s_ranks=$((_s_per_gpu * ${_s_gpus:-$_s_job_gpus}))
    elif [ "${_s_per_rank:-0}" -gt 0 ]; then _s_ranks=$((${_s_gpus:-$_s_job_gpus} / _s_per_rank))
    elif [ -n "$_s_is_multi" ]; then
        _s_ranks=$(awk '/^[ \t]*[0-9]/ { n = split($1, r, /[-,]/); for (; n; n--) if (r[n] + 0 > most) most = r[n] + 0 }
            END { print most + 1 }' <"$1")
    fi
    [ "${_s_ranks:-0}" -gt 0 ] || _s_ranks=1
    if [ "${_s_per_rank:-0}" -gt 0 ] && [ "$_s_gpus" != 0 ]; then
        _s_gpus=$((_s_per_rank * _s_ranks)) _s_bind=${_s_bind:-per_task:$_s_per_rank}
    fi
    _s_bind=${_s_bind:-${_s_per_gpu:+single:$_s_per_gpu}}
    [ "${_s_gpus:=$_s_job_gpus}" -le "$_s_job_gpus" ] ||
        _s_fail 1 "error: Unable to create step: it asks for $_s_gpus GPUs, and the job has $_s_job_gpus"
}

# Sets _s_places to free ones among these, and claims them, or fails if there are too few.
# Arguments: their kind, how many the step needs, how many the job has.
_s_claim() {
    _s_places="" _s_place=0 _s_number=0
    while [ "$_s_number" -lt "$2" ]; do
        [ "$_s_place" -lt "$3" ] || return 1
        _s_holder=""
        [ -n "$_s_overlap" ] || read -r _s_holder <"$_s_state/$1.$_s_place"
        if [ -z "$_s_holder" ] || ! kill -s 0 "$_s_holder"; then
            _s_places="$_s_places $_s_place" _s_number=$((_s_number + 1))
        fi
        _s_place=$((_s_place + 1))
    done 2>/dev/null
    [ -n "$_s_overlap" ] || for _s_place in $_s_places; do echo $$ >"$_s_state/$1.$_s_place"; done
}

# Claims the step's GPUs or, if it has none, room among the job's ranks. Gives it its number.
_s_try_to_start() {
    until ln -s $$ "$_s_state/lock" 2>/dev/null; do
        [ -w "$_s_state" ] || _s_fail 1 "error: $_s_state is gone"
        _s_holder=$(readlink "$_s_state/lock") && ! kill -s 0 "$_s_holder" 2>/dev/null &&
            [ "$(readlink "$_s_state/lock")" = "$_s_holder" ] && rm -f "$_s_state/lock"
        _s_pause 0.02
    done
    _s_room=${SLURM_TASKS_PER_NODE:-1} _s_room=${_s_room%%[!0-9]*} _s_step=""
    if [ "$_s_gpus" -gt 0 ]; then _s_claim gpu "$_s_gpus" "$_s_job_gpus"
    elif [ "$_s_job_gpus" -eq 0 ] && [ "$_s_room" -gt 1 ] && [ "$_s_ranks" -le "$_s_room" ]; then
        _s_claim rank "$_s_ranks" "$_s_room"
    fi && {
        { read -r _s_step <"$_s_state/steps"; } 2>/dev/null
        echo $((${_s_step:=0} + 1)) >"$_s_state/steps"
    }
    rm -f "$_s_state/lock"
    [ -n "$_s_step" ]
}

# Waits until other steps leave room for this one.
_s_start_step() {
    _s_waited=0
    until _s_try_to_start; do
        [ "$_s_waited" -lt $((${_s_patience:-999999999} * 4)) ] ||
            _s_fail 1 "error: Unable to create step: Requested nodes are busy"
        [ "$_s_waited" -ne 20 ] || _s_say "waiting for the job's other steps; --overlap would share with them"
        _s_waited=$((_s_waited + 1))
        if [ "$_s_waited" -le 20 ] || [ -n "$_s_patience" ]; then _s_pause 0.25; else sleep 1; fi
    done
    _s_host=$(uname -n)
    export SLURM_STEP_ID="$_s_step" SLURM_STEPID="$_s_step" SLURM_STEP_NODELIST="$_s_host"
    export SLURM_STEP_NUM_NODES=1 SLURM_STEP_NUM_TASKS="$_s_ranks" SLURM_STEP_TASKS_PER_NODE="$_s_ranks"
    export SLURM_NODEID=0 SLURM_LAUNCH_NODE_IPADDR=127.0.0.1 SLURM_SRUN_COMM_HOST=127.0.0.1
    SLURM_GTIDS=$(awk -v n="$_s_ranks" 'BEGIN { for (i = 0; i < n; i++) printf "%s%d", (i ? "," : ""), i }')
    export SLURM_GTIDS
    if [ -z "$_s_preserves" ]; then
        export SLURM_NTASKS="$_s_ranks" SLURM_NPROCS="$_s_ranks" SLURM_TASKS_PER_NODE="$_s_ranks"
        export SLURM_NNODES=1 SLURM_JOB_NUM_NODES=1
        [ "$_s_ranks${SLURM_NTASKS_PER_NODE-}$_s_per_node" = 1 ] || export SLURM_NTASKS_PER_NODE="$_s_ranks"
    fi
    [ -z "$_s_per_rank" ] || export SLURM_GPUS_PER_TASK="$_s_per_rank"
}

# Prints the places among the job's GPUs of those that this rank gets. As under Slurm, a rank whose
# binding names none of the step's gets the first.
_s_bound_places() {
    _s_bind=$_s_bind awk -v rank="$_s_rank" -v places="$_s_places" '
        function give(at) { if (at + 1 in place) given = given (given == "" ? "" : ",") place[at + 1] }
        function hex(text,    n) {
            for (sub(/^0x/, "", text); text != ""; text = substr(text, 2))
                n = n * 16 + index("123456789abcdef", substr(text, 1, 1))
            return n
        }
        BEGIN {
            count = split(places, place, " ")
            split(tolower(ENVIRON["_s_bind"]), bind, ":")
            each = bind[2] + 0 > 0 ? bind[2] + 0 : 1
            for (i = 1; i <= split(bind[2], item, ","); i++)
                for (n = split(item[i], part, "*") > 1 ? part[2] + 0 : 1; n > 0; n--) list[size++] = part[1]
            own = size ? list[rank % size] : ""
            if (bind[1] == "single") give(int(rank / each) % count)
            else if (bind[1] == "per_task") for (i = 0; i < each; i++) give(rank * each + i)
            else if (bind[1] == "map_gpu") give(own ~ /^0x/ ? hex(own) : own + 0)
            else for (i = 0; i < count; i++) if (bind[1] != "mask_gpu" || int(hex(own) / 2 ^ i) % 2) give(i)
            print (given == "" ? place[1] : given)
        }'
}

# Shows this rank its GPUs.
_s_give_gpus() {
    [ "$_s_job_gpus" -gt 0 ] || return 0
    _s_own="" CUDA_VISIBLE_DEVICES=""
    if [ "$_s_gpus" -gt 0 ]; then
        _s_own=$(_s_bound_places) CUDA_VISIBLE_DEVICES=$_s_own
        [ -z "${SLURM_JOB_GPUS-}" ] || CUDA_VISIBLE_DEVICES=$(_s_pick "$SLURM_JOB_GPUS" "$_s_own")
        export SLURM_STEP_GPUS="$CUDA_VISIBLE_DEVICES" SLURM_GPUS_ON_NODE="$_s_gpus"
    else
        unset SLURM_STEP_GPUS SLURM_GPUS_ON_NODE
    fi
    export CUDA_VISIBLE_DEVICES
    # A step inside a step picks from the job's list again.
    export _gpulane_job_uuids="${_gpulane_job_uuids-${GPULANE_GPU_UUIDS-}}"
    [ -n "$_gpulane_job_uuids" ] || return 0
    GPULANE_GPU_UUIDS=$(_s_pick "$_gpulane_job_uuids" "$_s_own")
    export GPULANE_GPU_UUIDS NVIDIA_VISIBLE_DEVICES="${GPULANE_GPU_UUIDS:-none}"
}

# The launcher's hooks on a Slurm node. node.py gives the parameters.

before_unit() {
    gpulane_unit=${GPULANE_UNIT-} gpulane_host=${SLURMD_NODENAME-}
    _hook_spool=${GPULANE_BATCH_SCRIPT-} _hook_spool=${_hook_spool%/*/*}
    unset GPULANE_BATCH_SCRIPT
    _hook_spool_time=$(spool_time)
    [ -z "$_hook_submit_dir" ] || export SLURM_SUBMIT_DIR="$_hook_submit_dir"
    # An --export among the job's own options would otherwise keep its variables from srun's steps.
    if [ -z "$_hook_is_as_written" ] || [ -n "$_hook_adds_variables" ]; then
        export SLURM_EXPORT_ENV=ALL
    fi
    if [ "$_hook_nodes" -eq 1 ] || [ -z "$_hook_spreads" ]; then unset GPULANE_UNIT; fi
    [ "$_hook_nodes" -eq 1 ] || [ -n "$_hook_is_as_written" ] || export_rendezvous
    [ -z "$_hook_reserve" ] || find_end
}

# Sets _hook_end to the time of Slurm's limit, if it has one. Releases before 23.02 must be asked.
find_end() {
    _hook_end=${SLURM_JOB_END_TIME:-$(SLURM_TIME_FORMAT=%s own_field EndTime | tr -d ' ')}
    case $_hook_end in '' | *[!0-9]*) _hook_end=''; return ;; esac
    _hook_left=$((_hook_end - $(date +%s)))
    [ "$_hook_reserve" -le $((_hook_left / 10)) ] || _hook_reserve=$((_hook_left / 10))
    # Slurm puts the end of a job with no limit a year ahead.
    [ "$_hook_left" -gt $((360 * 86400)) ] || gpulane_ends_at=$((_hook_end - _hook_reserve))
}

# Requeues the job, and waits up to half an hour for a controller that doesn't answer. A job that
# Slurm is ending before its limit is left to it, since a cancelled one would come back.
new_allocation() {
    command -v scontrol >/dev/null || return
    _hook_deadline=$(($(date +%s) + 1800))
    until _hook_state=$(own_field State) && [ -n "$_hook_state" ]; do
        [ -z "$gpulane_stopping" ] && [ "$(date +%s)" -lt "$_hook_deadline" ] || return 1
        sleep 10
    done
    case $_hook_state in
        RUNNING* | SIGNALING*) ;;
        *) [ -n "$_hook_end" ] && [ "$(date +%s)" -ge "$_hook_end" ] || return 0 ;;
    esac
    (unset SLURM_CLUSTERS; scontrol requeue "$(own_id)")
}

dismiss_units() {
    unset SLURM_CLUSTERS SCANCEL_ACCOUNT SCANCEL_NAME SCANCEL_PARTITION SCANCEL_QOS SCANCEL_USER
    _hook_first=$((gpulane_unit - SLURM_ARRAY_TASK_ID)) _hook_list=''
    for _hook_unit; do
        [ "$_hook_unit" -lt "$_hook_first" ] || _hook_list=$_hook_list,$((_hook_unit - _hook_first))
    done
    scancel "${SLURM_ARRAY_JOB_ID}_[${_hook_list#,}]"
}

# Where Slurm assigns no GPUs, this variable can only be the submitter's own.
offered_gpus() {
    [ -z "$_hook_assigns_gpus" ] || printf %s "${CUDA_VISIBLE_DEVICES-}"
}

# Tells the job's processes where the first node is.
export_rendezvous() {
    gpulane_node_rank=${SLURM_NODEID:-0}
    if [ -z "$gpulane_is_node_share" ]; then
        MASTER_ADDR=${SLURMD_NODENAME:-$(uname -n)}
        _hook_address=$(scontrol show node "$MASTER_ADDR" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
        MASTER_ADDR=${_hook_address:-$MASTER_ADDR}
    fi
    gpulane_meet_at "$MASTER_ADDR" $((20000 + SLURM_JOB_ID % 10000)) "$SLURM_JOB_NUM_NODES" \
        "${_hook_spreads:+$gpulane_node_rank}"
}

# Sends a script its --signal before this attempt's limit. Slurm knows only that of the last.
before_command() {
    [ -n "$_hook_signal" ] || return 0
    (
        sleep "$_hook_signal_after" &&
            if [ -n "$_hook_signals_script" ]; then kill -"$_hook_signal" $$
            else scancel --signal="$_hook_signal" "$(own_id)"; fi &
    ) >/dev/null 2>&1
}

on_each_node() {
    unset SRUN_CPUS_PER_TASK
    exec srun -N "$_hook_nodes" -n "$_hook_nodes" --ntasks-per-node=1 --kill-on-bad-exit \
        ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} "$@"
}

# Only Slurm can reach the steps that a script has started on other nodes.
on_warning() {
    ! has_far_steps || (unset SLURM_CLUSTERS; scancel --signal="$1" "$(own_id)")
}

# srun answers SIGTERM by killing its step, and repeats other signals.
is_spared() {
    [ -z "$_hook_spreads" ] || [ "$_hook_nodes" -eq 1 ] || [ -n "$gpulane_is_node_share" ] || return
    [ "$2" = srun ] || { has_far_steps && grep -qa 'SLURM_STEP_ID=[0-9]' "/proc/$1/environ"; }
}

has_far_steps() {
    [ "${SLURM_JOB_NUM_NODES:-1}" -gt 1 ] && { [ -z "$_hook_spreads" ] || [ "$_hook_nodes" -eq 1 ]; }
}

# Waits for the signal of a preemption that has begun. One with a GraceTime warns srun's steps
# alone, so the command may end, even with code 0, before the launcher hears.
after_command() {
    [ -z "$_hook_is_as_written" ] || ask_if_stopped
    [ -z "$_hook_warned_for" ] || note_if_warned
    [ -z "$gpulane_is_node_share" ] || sit_out_grace
    [ -z "$gpulane_is_node_share$gpulane_timed_out" ] || return 0
    [ "$gpulane_code" -ne 0 ] || [ "${SLURM_JOB_NUM_NODES-}" != 1 ] ||
        [ -n "$_hook_is_as_written" ] || may_have_been_warned || return 0
    while [ -z "$gpulane_stopping" ] && is_preempted; do
        sleep 10 &
        wait $!
    done
}

# A command on one node is no step, so only steps that it has started can have had a warning. A new
# step's number tells if there were any. Slurm isn't asked if no step has begun on this node.
may_have_been_warned() {
    _hook_earlier=$_hook_spool_time _hook_spool_time=$(spool_time)
    [ -z "$_hook_spool_time" ] || [ "$_hook_spool_time" != "$_hook_earlier" ] || return
    is_preempted || return
    [ "$(srun --overlap --immediate=5 -n1 printenv SLURM_STEP_ID </dev/null 2>/dev/null)" != 0 ]
}

# Prints when slurmd's spool folder, in which each step has a socket, has last changed. Prints
# nothing if this job's own socket isn't to be seen there, or if the times are whole seconds.
spool_time() {
    set -- "$_hook_spool"/*_"${SLURM_JOB_ID-}".*
    [ -S "$1" ] && set -- "$(stat -c %y "$_hook_spool" 2>/dev/null)" || return 0
    case $1 in *.000000000*) ;; *) echo "$1" ;; esac
}

# Keeps a node whose command has died of a preemption's warning until the next signal. For its
# failure srun would kill the other nodes after KillWait, in what is left of their GraceTime.
sit_out_grace() {
    [ "$gpulane_stopping" = 1 ] && [ "$gpulane_code" -ne 0 ] && is_preempted || return 0
    while own_field State | grep -q -e ^RUNNING -e ^SIGNALING; do
        sleep 60 &
        wait $! || return 0
    done
}

# A script that ends after its own --signal has reached its limit. Slurm sends that up to 30 seconds
# early, and the launcher hears only one that is meant for the script itself.
note_if_warned() {
    [ -z "$gpulane_timed_out$gpulane_stopping" ] && [ -n "${_hook_end-}" ] || return 0
    [ "$(date +%s)" -ge $((_hook_end - _hook_warned_for - 30)) ] || return 0
    [ -z "$_hook_signals_script" ] || [ -n "${gpulane_heard-}" ] || return 0
    gpulane_timed_out=1
    gpulane_note timeout
}

# Only Slurm knows if an sbatch script was stopped. Its SIGTERM may be the warning that it asked for,
# and one that requeues itself may end before any signal comes.
ask_if_stopped() {
    case $(own_field State) in
        RUNNING* | SIGNALING* | CONFIGURING* | RESIZING*) gpulane_stopping='' ;;
        [A-Z]*) gpulane_stopping=1 ;;
    esac
}

is_preempted() {
    own_field PreemptTime | grep -q '[0-9]'
}

# Prints one of squeue's fields for this job.
own_field() (
    unset SLURM_CLUSTERS SQUEUE_ACCOUNT SQUEUE_NAMES SQUEUE_PARTITION SQUEUE_QOS SQUEUE_USERS
    squeue --noheader --states=all --jobs="$(own_id)" --Format="$1" 2>/dev/null | head -n 1
)

own_id() {
    echo "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
}

# The launcher's hooks in every task's Pod. job_manifest.py gives the parameters, and carry.sh and
# tally.sh have the further hooks of a job with a depot.

# Arguments: the task's position and the unit's earlier Pods. The sidecar adds an attempt to salvage.
before_unit() {
    gpulane_host=$GPULANE_HOST gpulane_restarts=${2:-0} gpulane_cancel_list=/gpulane/job/cancelled
    # The task is killed before the kubelet would kill everything, so that its files can still leave.
    gpulane_stop_within_s=${_hook_grace_s:-0}
    _hook_path=${PATH%:/gpulane/run/tools} _hook_libraries=${LD_LIBRARY_PATH+=$LD_LIBRARY_PATH}
    [ -z "$_hook_finds_gpus" ] || find_gpus
    case " ${_hook_sharing_nodes-} " in ' * ' | *" $GPULANE_HOST "*) gpulane_gpus_are_shared=1 ;; esac
    [ -z "$gpulane_is_interactive" ] || SHELL=$(command -v bash || echo sh)
    [ -z "$_hook_tallies" ] || [ $# -ge 3 ] || prepare_tally "$@"
    [ -z "$_hook_carries" ] || prepare_carrying "$@"
}

before_command() {
    restore_variables
}

# A cancelled task is no failure of its Pod, which Kubernetes might replace or hold against the Job.
on_exit() {
    [ -z "${gpulane_is_cancelled-}" ] || exit 0
}

# Gives a manifest's command the variables that it would have had without the launcher.
restore_variables() {
    [ -z "$_hook_hides_index" ] || unset JOB_COMPLETION_INDEX
    [ -n "$_hook_is_as_written" ] || return 0
    PATH=$_hook_path
    unset LD_LIBRARY_PATH
    [ -z "$_hook_libraries" ] || export LD_LIBRARY_PATH="${_hook_libraries#=}"
}

# Adds to the search paths a driver that is only mounted, as GKE's is.
use_mounted_driver() {
    [ -d /usr/local/nvidia ] || return 0
    case :$PATH: in *:/usr/local/nvidia/bin:*) ;; *) PATH=$PATH:/usr/local/nvidia/bin ;; esac
    case :${LD_LIBRARY_PATH-}: in
        *:/usr/local/nvidia/lib64:*) ;;
        *) export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64" ;;
    esac
}

# secrets.sh calls this once it has set the job's variables.
keep_driver_in_reach() {
    [ -z "$_hook_finds_gpus" ] || [ -n "$_hook_is_as_written" ] || use_mounted_driver
}

# Lists the container's cards. A Pod sees its own alone, whatever way the device plugin names them.
find_gpus() {
    use_mounted_driver
    if command -v nvidia-smi >/dev/null; then
        _hook_gpus=$(gpulane_nvidia_smi -L | sed -n 's/.*(UUID: \(.*\))$/\1/p')
        _hook_gpus=$(printf '%s\n' "$_hook_gpus" | grep '^MIG-' || printf '%s\n' "$_hook_gpus")
        case ${NVIDIA_VISIBLE_DEVICES-} in GPU-* | MIG-*) _hook_gpus=$NVIDIA_VISIBLE_DEVICES ;; esac
    else
        # shellcheck disable=SC2012
        _hook_gpus=$(ls /dev/nvidia[0-9]* 2>/dev/null | awk '{ print NR - 1 }')
        [ -n "$_hook_gpus" ] || [ -z "$_hook_needs_gpus" ] ||
            gpulane_problem="its container got no GPU: the target may need a runtime_class, such as nvidia"
    fi
}

offered_gpus() {
    printf %s "$_hook_gpus" | tr '\n' ,
}

# The launcher's hooks on a Grid Engine node. node.py gives the parameters.

before_unit() {
    [ -z "$_hook_submit_dir" ] || export SGE_O_WORKDIR="$_hook_submit_dir"
    [ -z "$gpulane_is_interactive" ] || return 0
    find_unit "$@"
    [ -z "$_hook_is_as_written" ] || name_the_shell
    [ -z "$_hook_reserve" ] || find_end
    watch_for_cancel
}

# Where gpulane has asked for no h_rt, the job's own options, the site or the queue may set one.
find_end() {
    [ -n "$_hook_wall_time" ] || _hook_wall_time=$(PATH=$PATH:${SGE_BINARY_PATH-} qstat -j "$JOB_ID" 2>/dev/null |
        sed -n 's/^hard.resource_list.*[ ,]h_rt=\([0-9][0-9:]*\).*/\1/p' |
        awk -F : '{ for (i = 1; i <= NF; i++) seconds = seconds * 60 + $i; print seconds; exit }')
    _hook_wall_time=${_hook_wall_time:-$_hook_queue_time}
    [ "${_hook_wall_time:-0}" -gt 0 ] || return 0
    [ "$_hook_reserve" -le $((_hook_wall_time / 10)) ] || _hook_reserve=$((_hook_wall_time / 10))
    gpulane_ends_at=$(($(date +%s) + _hook_wall_time - _hook_reserve))
}

# It works only from a node that is a submit host too.
dismiss_units() {
    _hook_list=''
    for _hook_unit; do _hook_list="$_hook_list $JOB_ID.$((_hook_unit - gpulane_unit + SGE_TASK_ID))"; done
    # shellcheck disable=SC2086
    PATH=$PATH:${SGE_BINARY_PATH-} qdel $_hook_list
}

new_allocation() {
    _hook_runs_again=1
}

# Tells a native script's command which shell the queue runs scripts with, and under what name.
name_the_shell() {
    _hook_config=$(grep -E '^(shell_path|shell_start_mode|use_login_shell)=' \
        "${SGE_JOB_SPOOL_DIR-}/config" 2>/dev/null)
    case $_hook_config in '' | *=unix_behavior*) return ;; esac
    _gpulane_shell=$(printf '%s\n' "$_hook_config" | sed -n 's/^shell_path=//p')
    _gpulane_shell_name=${_gpulane_shell##*/}
    case $_hook_config in *use_login_shell=1*) _gpulane_shell_name=-$_gpulane_shell_name ;; esac
    export _gpulane_shell _gpulane_shell_name
}

# Sends the launcher SIGTERM once `gpulane cancel` has made its file. qdel sends only SIGKILL.
watch_for_cancel() {
    ! is_cancelled || exit 0
    (
        trap '' USR1 USR2
        until is_cancelled; do sleep 2 && kill -s 0 $$ || exit; done
        kill -s TERM $$
    ) >/dev/null 2>&1 &
}

# Opening the folder makes an NFS client drop what it has cached of it.
is_cancelled() {
    true <"$gpulane_folder" && [ -e "$gpulane_folder/$_hook_cancel_file" ]
}

# A site names a job's cards in CUDA_VISIBLE_DEVICES, as the ids of an RSMAP, or in SGE_GPU.
# An id is a UUID, or ends in its card's number.
offered_gpus() {
    _hook_ids=${_hook_ids_variable:+$(printenv "$_hook_ids_variable")}
    _hook_ids=${_hook_ids:-${SGE_GPU-}}
    if [ -n "${CUDA_VISIBLE_DEVICES-}" ]; then
        printf %s "$CUDA_VISIBLE_DEVICES"
    elif [ -z "$_hook_ids" ]; then
        printf %s "${CUDA_VISIBLE_DEVICES+none}"
    elif is_confined; then # the driver numbers the cards that are open to the job from 0
        echo "$_hook_ids" | tr -s ', ' '\n' | awk '{ printf "%d,", NR - 1 }'
    else
        echo "$_hook_ids" | tr -s ', ' '\n' | awk -v first="$(first_id)" '
            /^(GPU|MIG)-.../ { print; next }
            match($0, /[0-9]+$/) { print substr($0, RSTART) - first }' | paste -s -d , -
    fi
}

# Whether some of the node's cards are closed to the job.
is_confined() {
    for _hook_device in /dev/nvidia[0-9]*; do
        [ ! -e "$_hook_device" ] || [ -r "$_hook_device" ] || return 0
    done
    return 1
}

# Prints the number in the id of the node's first card: 0 or 1.
first_id() {
    for _hook_size in $_hook_sizes_from_one; do
        [ "$(gpulane_nvidia_smi -L | grep -c '^GPU')" != "$_hook_size" ] || { echo 1; return; }
    done
    echo 0
}

# With 99 a native script asks to be run again, so that is no result.
after_command() {
    [ -n "$_hook_is_as_written" ] && [ "$gpulane_code" = 99 ] && [ -z "$gpulane_stopping" ] || return 0
    gpulane_stopping=1 _hook_runs_again=1
}

# Grid Engine would run the job again for 99, and keep it in an error state for 100.
after_unit() {
    case $gpulane_status in 99 | 100) gpulane_status=1 ;; esac
    [ -z "${_hook_runs_again-}" ] || gpulane_status=99
}

# Saves a shell's exit code, since qrsh says 1 if it looks for the job once more and finds it gone.
on_exit() {
    [ -z "$gpulane_is_interactive" ] || echo "$1" >"$gpulane_folder/$_hook_code_file"
}

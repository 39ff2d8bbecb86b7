# Lets commands run beside the task, as `gpulane exec` does. guest.sh is the other side.

# Sets _gl_door to the file that describes this launcher's current attempt.
_gl_name_door() {
    _gl_door=$_gl_dir/running.${gpulane_unit:-$$}.${gpulane_node_rank:-0}${_gl_door_suffix-}
}

# Writes that file, as shell. It starts no process, and overwrites the last attempt's in place, since
# a file system may flush a file that was emptied first.
_gl_open_door() {
    _gl_name_door
    [ -z "$_gl_keeps_setup" ] || (umask 077; : >"$_gl_door.setup")
    export _gpulane_dir="$_gl_dir" _gpulane_launcher="$_gl_script" _gpulane_work="$PWD"
    export _gpulane_image="${gpulane_image-}"
    {
        _gl_print_door_head
        printf '%s\n' "_gl_devices='$_gl_devices' _gl_uuids='$_gl_uuids' _gl_port=${_gl_port-}" \
            "_gl_name_suffix=${_gl_name_suffix-}" \
            "_gl_witness=${_gl_witness-} _gl_data_guard=${_gl_data_guard-} _gl_used=${_gl_runtime-}"
        export -p
        echo return
    } 1<>"$_gl_door"
    unset _gpulane_dir _gpulane_launcher _gpulane_work _gpulane_image
} 2>/dev/null

# Prints the lines that name the attempt. Their width is fixed, so they can be overwritten alone.
_gl_print_door_head() {
    printf '%-99s\n' "# $gpulane_task ${gpulane_node_rank:-0} $_gl_tree $_gl_table_line ${_gl_lane-}" \
        "gpulane_position=$gpulane_position gpulane_attempt=$gpulane_attempt _gl_host_pid=$$"
}

# Tells the task's shell, or a guest's, of the file for what `setup` has left. A guest enters the very
# container of Docker or Podman, so the file lies in there. Any other mounts _gl_setup_file.
_gl_offer_setup_file() {
    case ${_gl_runtime-} in
        docker | podman)
            _gl_setup_file=''
            _gl_set _gpulane_setup "/dev/shm/.gpulane-$_gl_tree${_gl_name_suffix-}" ;;
        *)
            _gl_setup_file=$_gl_door.setup
            _gl_set _gpulane_setup "$_gl_setup_file" ;;
    esac
}

# Kills the commands that run beside the attempt. Each has added its mark to a file.
_gl_dismiss_guests() {
    _gl_name_door
    [ -e "$_gl_door.guests" ] || return 0
    _gl_guests=$(cat "$_gl_door.guests")
    rm -f "$_gl_door.guests"
    for _gl_guest in $_gl_guests; do _gl_kill "$_gl_guest"; done
}

_gl_close_door() {
    _gl_name_door
    [ ! -e "$_gl_door" ] || rm -f "$_gl_door" "$_gl_door.setup"
}

# What a client does with tasks' folders, on any disk that it can reach. It needs folder.sh.

# Unpacks the task's archive if one has arrived, and runs a command. A failure ends the script.
# Arguments: the task, its attempt, `last` if it has ended or else `live`, and the command.
_gl_visit() {
    gpulane_task=$1 gpulane_attempt=$2
    _gl_locate
    [ ! -f "$gpulane_archive" ] || _gl_open "$2" "$3" || exit
    shift 3
    "$@" || exit
}

# Prints the task's list, and then its argument. A first line says if the task has adopted files.
_gl_print_list() {
    [ "$gpulane_task" != 0 ] || [ ! -e "$_gl_dir/adopted" ] || echo adopted//
    _gl_list "$gpulane_attempt" && printf %s "$1"
}

# As `_gl_print_list`, once task 0 has what any task wrote to `..`.
_gl_adopt_and_print_list() {
    if [ "$gpulane_task" = 0 ] && _gl_adopt_strays; then
        true >>"$_gl_dir/adopted" && _gl_relist "$gpulane_attempt" || return
    fi
    _gl_print_list "$1"
}

# Makes retry/TASK.tar, if the task has a folder. In `tasks`, a listing would take it for an arrival
# and remove it.
_gl_pack_for_retry() (
    gpulane_archive=$_gl_dir/retry/$gpulane_task.tar
    [ -d "$gpulane_work" ] || { rm -f "$gpulane_archive"; exit; }
    _gl_wait_for_lock "$_gl_dir/tasks.lock"
    mkdir -p "$_gl_dir/retry" && { _gl_is_listed || _gl_relist "$gpulane_attempt"; } && _gl_pack_folder
)

# The launcher's hooks on a DIRAC worker. node.py gives the parameters. It needs element.sh.

before_unit() {
    _hook_grid_folder=$PWD
    take_input_sandbox
    relay_a_kill
    ! is_contained || find_own_cards
}

# Moves what the input sandbox brought to where the launcher looks for it.
take_input_sandbox() {
    mkdir -p "$gpulane_folder/tasks" "$gpulane_folder/records" "$gpulane_folder/work"
    [ -d "$_hook_input_folder" ] || return 0
    for _hook_file in "$_hook_input_folder"/*; do
        case ${_hook_file##*/} in
            [0-9]*.tar) mv "$_hook_file" "$gpulane_folder/tasks" ;;
            *.*) mv "$_hook_file" "$gpulane_folder" ;;
        esac
    done
    rmdir "$_hook_input_folder"
}

# Starts a child that passes SIGTERM on to the launcher, and outlives it. To kill a job, DIRAC
# signals the launcher's children, waits for them, and only then signals the launcher. If it gets
# that far it loses the exit code, and sends no sandbox.
relay_a_kill() {
    (
        trap '' USR1 USR2
        trap 'kill -s TERM $$' TERM
        while kill -s 0 $$; do sleep 3 & wait $!; done
        sleep 3
    ) </dev/null >/dev/null 2>&1 &
}

# Gives the task what DIRAC has delivered to its own folder.
after_inputs() {
    [ -n "$_hook_has_grid_files" ] || return 0
    for _hook_file in "$_hook_grid_folder"/* "$_hook_grid_folder"/.[!.]*; do
        case ${_hook_file##*/} in launch.sh | .gpulane*) continue ;; esac
        [ ! -e "$_hook_file" ] || [ -e "./${_hook_file##*/}" ] ||
            cp -al "$_hook_file" . 2>/dev/null || cp -pRP "$_hook_file" . || return
    done
}

# Gives DIRAC's folder the task's files, for it to pick the OutputData from.
# shellcheck disable=SC2016
before_listing() (
    [ -n "$_hook_has_grid_files" ] || exit 0
    cd "$gpulane_work" && find . \( -type f -links 1 -o -type l \) -exec sh -c 'for file do
        mkdir -p "$0/${file%/*}" && { ln -f "$file" "$0/$file" || cp -pPf "$file" "$0/$file"; }
    done' "$_hook_grid_folder" {} +
)

after_unit() {
    # A retry brings the archives of other units too, and of tasks that then never start.
    for _hook_file in "$gpulane_folder"/tasks/*.tar; do
        _hook_name=${_hook_file##*/}
        [ -d "$gpulane_folder/work/${_hook_name%.tar}" ] || rm -f "$_hook_file"
    done
    # With nowhere to put an output sandbox that is too big, DIRAC drops it and runs the job again.
    [ -z "$_hook_most_bytes" ] || gpulane_fit_results "$_hook_most_bytes" "DIRAC's sandbox"
    chmod -R u+w "$gpulane_folder/data" 2>/dev/null # or DIRAC can't remove its folder
    [ "$gpulane_status" -ne 222 ] || gpulane_status=1 # DIRAC would run the job again
}

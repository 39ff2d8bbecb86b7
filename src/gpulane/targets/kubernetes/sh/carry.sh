# The launcher's hooks, which take a task's folder from the depot and hand it in there.
# It needs courier.sh, and $task_count and $has_outputs of the job.
# shellcheck disable=SC2154,SC2034

# POSITION: fetches what the task's earlier attempts wrote.
recall_folder() {
    [ ! -e $own/alone ] || return 0
    set -- "$(_gl_select "$1" && echo "$_gl_task")"
    persist download "$own/tasks/$1.tar" recall "$1" ||
        _gl_problem="what it wrote before can't be fetched from the job's file Pod: $(cat $own/complaint)"
}

# A task that started without the depot must not replace what earlier attempts left there.
add_earlier_files() {
    [ -e $own/alone ] || return 0
    depot_patience=5
    download $own/earlier.tar recall "$_gl_task" || return 0
    [ ! -e $own/earlier.tar ] || {
        mkdir $own/earlier && (cd $own/earlier && tar -xof - <../earlier.tar) &&
            rm -f $own/earlier/.gpulane-wrote && _gl_merge $own/earlier "$_gl_work" old
    } && : >$own/rejoined
}

# Prints the most bytes of the task's archive. Its outputs may take all the room, while its other
# files leave enough for the outputs of other tasks.
room_in_depot() (
    [ ! -e $own/alone ] || [ -e $own/rejoined ] || exit 0
    ask_depot room "$_gl_task" </dev/null | {
        read -r answer free whole && [ "$answer" = room ] || exit 0
        outputs=$((_gl_output_bytes + 32768 + 2048 * $(grep -c '^. o ' "$_gl_work.wrote")))
        others=$((has_outputs ? task_count - 1 : 0))
        if [ $others -gt 0 ] && [ $((free - others * outputs)) -lt $((2 * $(size_of "$_gl_archive"))) ]; then
            answer=$(ask_depot count </dev/null)
            [ "${answer% *}" != count ] || others=$((others > ${answer#* } ? others - ${answer#* } : 0))
        fi
        most=$((free - others * outputs - (whole < 2500000000 ? whole / 10 : 250000000)))
        most=$((most > outputs ? most : outputs))
        echo $((most < free ? most : free > 0 ? free : 0))
    }
)

offer_folder() {
    case $(ask_depot put "$_gl_task" "$1" "$(size_of "$_gl_archive")" <"$_gl_archive") in
        kept) ;;
        outdated) _gl_lose "its files were not kept, since a later attempt had left its own" ;;
        full) # Another task was quicker to take the room.
            limit=$(room_in_depot)
            [ -n "$limit" ] && ! _gl_pack_within "$limit" ;;
        *) return 1 ;;
    esac
}

# A signal that comes after the command has ended doesn't stop the task, which would then run again.
note_the_end() {
    was_stopping=$_gl_stopping
}

hand_in_folder() {
    send_folder
    set -- $?
    _gl_stopping=$was_stopping
    return "$1"
}

send_folder() {
    if [ ! -e $own/alone ]; then
        persist offer_folder "$_gl_attempt" && return
    elif [ -e $own/rejoined ]; then
        persist offer_folder 0 && return
    fi
    echo "gpulane: the job's file Pod can't be reached or is full: $(cat $own/complaint)" >&2
    _gl_note stranded
    return 1
}

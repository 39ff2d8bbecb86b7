# Gives a task its inputs before an attempt, and leaves only what it wrote after the last.

_gl_stage_in() {
    _gl_locate
    _gl_said=$(_gl_prepare 2>&1) || _gl_problem="the task's folder can't be prepared: $_gl_said"
    [ -n "$_gl_problem" ] || [ -z "$_gl_has_data" ] || _gl_guard_data
}

_gl_prepare() {
    for _gl_tree_name in inputs data followed; do
        [ ! -f "$_gl_dir/$_gl_tree_name.tar" ] || _gl_unpack $_gl_tree_name || return
    done
    _gl_gather || return
    if [ -z "$_gl_carries" ]; then
        [ ! -f "$_gl_archive" ] || _gl_open $((_gl_attempt - 1)) last || return
    else
        rm -f "$_gl_dir/inputs.tar" "$_gl_dir/data.tar" "$_gl_dir/followed.tar" 2>/dev/null
        [ -d "$_gl_work" ] || _gl_open $((_gl_attempt - 1)) || return
    fi
    if [ -d "$_gl_work" ] && ! _gl_is_listed && _gl_can_scan; then
        _gl_relist $((_gl_attempt - 1)) || return
    fi
    [ -e "$_gl_work.given" ] || _gl_copy_inputs
}

# What an earlier attempt wrote wins over an input of the same name.
_gl_copy_inputs() {
    _gl_copy=$_gl_work.copy
    [ ! -e "$_gl_copy" ] || _gl_remove "$_gl_copy"
    mkdir -p "$_gl_copy" && cd "$_gl_copy" || return
    [ ! -e "$_gl_dir/inputs" ] || cp -pRP "$_gl_dir/inputs/." . || return
    _gl_take_followed && _gl_arrange || return
    if _gl_can_scan; then _gl_state; fi >"$_gl_copy.given" || return
    cd .. || return
    if [ -d "$_gl_work" ]; then
        _gl_merge "$_gl_copy" "$_gl_work" old && _gl_remove "$_gl_copy"
    else
        mv "$_gl_copy" "$_gl_work"
    fi && mv -f "$_gl_copy.given" "$_gl_work.given"
}

_gl_will_retry() {
    [ "$_gl_code" -ne 0 ] || [ -n "$_gl_timed_out" ] || return 1
    [ -z "$_gl_stopping" ] && [ "$_gl_retries" -gt 0 ] && _gl_has_retries_left
}

_gl_stage_out() {
    _gl_awaits_retry=''
    [ ! -e "$_gl_work.copy" ] || _gl_remove "$_gl_work.copy" "$_gl_work.copy".*
    [ -d "$_gl_work" ] || return 0
    [ -z "$_gl_has_data" ] || _gl_keep_changed_data
    ! _gl_will_retry || { _gl_awaits_retry=1; return 0; }
    _gl_collect
    if [ -n "$_gl_carries$_gl_is_alone" ] && _gl_adopt_strays "$_gl_carries"; then
        _gl_warn "it wrote outside its folder, and that is kept in written-outside"
    fi
    [ "$_gl_code$_gl_stopping$_gl_timed_out$_gl_problem" = 0 ] && _gl_succeeded=1 || _gl_succeeded=''
    _gl_tidy
    [ -z "$_gl_carries" ] || _gl_carry
    _gl_succeeded=''
    _gl_report
}

# Lists what the task wrote, and only then deletes the rest. Argument: the room in bytes, if limited.
_gl_tidy() {
    _gl_notes_left='' _gl_output_bytes=0
    _gl_can_scan || return 0
    set -- "$_gl_work.notes" "$_gl_work.spare" "$_gl_work.folders" "$_gl_work.listing" "${1-}"
    [ ! -e "$1" ] && [ ! -e "$2" ] && [ ! -e "$3" ] || rm -f "$1" "$2" "$3"
    if _gl_scan "$_gl_attempt" "$_gl_work" "$5" | cat >"$4" && _gl_read_notes "$1" &&
        mv -f "$4" "$_gl_work.wrote"; then
        (cd "$_gl_work" && { [ ! -s "$2" ] || xargs rm -f <"$2"; [ ! -s "$3" ] || xargs rmdir <"$3"; })
        [ -s "$_gl_work.wrote" ] || ! rmdir "$_gl_work" || set -- "$1" "$2" "$3" "$_gl_work.wrote"
        rm -f "$1" "$2" "$3" "$4" "$_gl_work.given"
    else
        _gl_notes_left="warning its files could not be listed, so its inputs stay too$_gl_newline"
        rm -f "$1" "$2" "$3" "$4"
    fi
} 2>/dev/null

# Fails unless the scan got to its last note.
_gl_read_notes() {
    _gl_line_read='' _gl_output_bytes=0
    while IFS= read -r _gl_next_line; do
        _gl_line_read=$_gl_next_line _gl_notes_left=$_gl_notes_left$_gl_next_line$_gl_newline
        [ "${_gl_line_read%% *}" != outputs ] || _gl_output_bytes=${_gl_line_read#* }
    done <"$1"
    [ "${_gl_line_read%% *}" = wrote ]
}

_gl_carry() {
    [ -d "$_gl_work" ] || return 0
    if ! _gl_pack_folder 2>/dev/null; then
        _gl_pack_within "$(df -Pk "$_gl_dir" | awk 'NR == 2 { printf "%.0f", $4 * 1000 }')" || return
    fi
    _gl_limit=$(_gl_room_left)
    if [ -n "$_gl_limit" ] && [ "$(wc -c <"$_gl_archive")" -gt "$_gl_limit" ]; then
        _gl_pack_within "$_gl_limit" || return
    fi
    _gl_hand_in || _gl_lose "its files could not be sent from the node"
}

# Arguments: why none of the task's files has left the node.
_gl_lose() {
    case $_gl_newline$_gl_notes_left in
        *"${_gl_newline}outputs "*) _gl_notes_left="lacks $1$_gl_newline" ;;
        *) _gl_notes_left="warning $1$_gl_newline" ;;
    esac
}

# Packs the folder again, into at most so many bytes. What doesn't fit is deleted and named.
# With `_gl_packer` the bytes are an estimate after compression, which the caller must check.
_gl_pack_within() {
    _gl_left_before=$(printf %s "$_gl_notes_left" | grep -e '^lacks ' -e '^warning files were left')
    _gl_tidy "${1:-0}"
    [ -z "$_gl_left_before" ] || _gl_notes_left=$_gl_left_before$_gl_newline$_gl_notes_left
    rm -f "$_gl_archive"
    [ -d "$_gl_work" ] || return 1
    _gl_is_listed && _gl_pack_folder 2>/dev/null &&
        { [ -n "${_gl_packer-}" ] || [ "$(wc -c <"$_gl_archive")" -le "${1:-0}" ]; } && return
    rm -f "$_gl_archive"
    _gl_lose "its files could not be packed to leave the node"
    return 1
}

_gl_report() {
    while [ -n "$_gl_notes_left" ]; do
        _gl_said=${_gl_notes_left%%"$_gl_newline"*} _gl_notes_left=${_gl_notes_left#*"$_gl_newline"}
        case $_gl_code:$_gl_said in
            0:lacks*) # No success without its outputs, and no use in trying again.
                _gl_note error "${_gl_said#* }"
                _gl_code=125 _gl_failures=$_gl_retries ;;
            *:lacks*) _gl_note warning "${_gl_said#* }" ;;
            *) _gl_note "${_gl_said%% *}" "${_gl_said#* }" ;;
        esac
    done
}

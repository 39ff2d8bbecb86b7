# The launcher's hooks on an HTCondor execute host. node.py gives the parameters, and units.py
# describes the unit's folder. It needs tails.sh, and allocations.sh if the job may be requeued.

# The last archive that was handed in, and the bytes that this start has carried and streamed.
_hook_archive='' _hook_archive_task='' _hook_archive_bytes=0 _hook_carried=0 _hook_streamed=0
_hook_cut_task='' # the last whose folder could not leave whole

# Arguments: the unit, its earlier starts, and the seconds that HTCondor gives it to stop.
before_unit() {
    # HTCondor gives a job neither PATH nor, at most sites, HOME.
    export PATH HOME="${HOME:-$PWD}"
    mkdir -p "$gpulane_folder/tasks"
    if [ -z "$gpulane_is_interactive" ]; then
        _hook_start=$2 gpulane_stop_signals=$_hook_stop_signals
        keep_tails
        [ -n "$_hook_is_streamed" ] || name_start
        [ -z "$_hook_requeues" ] || set_end_of_allocation
        set_time_to_stop "${3-}"
        take_up_earlier_starts || exit 125
        take_cancelled_tasks
    fi
    [ -z "$_hook_sent_image" ] || gpulane_image=$gpulane_folder/$_hook_sent_image
    # HTCondor only names the cards to Docker. Without NVIDIA's runtime there is no driver.
    if [ -n "$_hook_needs_driver" ] && ! has_driver; then
        gpulane_problem="the task asked for a GPU, but its container has no NVIDIA driver: the execute host's runtime doesn't pass GPUs on"
    fi
}

# Says which start this is, since what condor_tail shows has no name.
name_start() {
    echo "gpulane start $_hook_start of $_hook_token"
    echo "gpulane start $_hook_start of $_hook_token" >&2
}

# Has the launcher kill a task that is slow to stop. HTCondor would kill it together with its files.
set_time_to_stop() {
    case $1 in '' | *[!0-9]*) set -- 600 ;; esac
    gpulane_stop_within_s=${_hook_grace_s:-$(($1 / 2))}
    [ "$gpulane_stop_within_s" -le $(($1 * 3 / 4)) ] || gpulane_stop_within_s=$(($1 * 3 / 4))
}

# Copies to the launcher's list the tasks that were cancelled before this start: see single_tasks.py.
take_cancelled_tasks() {
    [ -n "${gpulane_cancel_list-}" ] || return 0
    _hook_spans=$(sed -n 's/^GpulaneCancelled[0-9a-f]* = "\(.*\),"$/\1/p' "${_CONDOR_JOB_AD:-.job.ad}")
    [ -z "$_hook_spans" ] || echo "$_hook_spans" | tr , '\n' >>"$gpulane_cancel_list"
} 2>/dev/null

has_driver() {
    for _hook_folder in /usr/lib* /usr/lib/*-gnu /usr/local/nvidia/lib* /.singularity.d/libs \
        $(printf %s "${LD_LIBRARY_PATH-}" | tr : ' '); do
        [ ! -e "$_hook_folder/libcuda.so.1" ] || return 0
    done
    command -v nvidia-smi >/dev/null
}

# Reads the unit's folder as HTCondor brought it. What is put in $_hook_going is added to it.
take_up_earlier_starts() {
    set -- "$_hook_round.$gpulane_unit"
    _hook_going=$gpulane_folder/outgoing/units/$1
    _hook_notes=$_hook_going/$_hook_start.notes
    mkdir -p "$_hook_going" || return
    [ ! -e "$gpulane_folder/$1" ] || mv "$gpulane_folder/$1" "$gpulane_folder/.came" || return
    [ "$_hook_start" -eq 0 ] || list_attempts >"$gpulane_folder/.attempts" || return
    [ ! -d "$gpulane_folder/.came" ] || act_on_review
}

# Prints `TASK LAST FAILURES RESUMES` for each task that each earlier start is known to have tried,
# and `unknown` after a start that may have tried more.
list_attempts() (
    _hook_earlier=0
    while [ "$_hook_earlier" -lt "$_hook_start" ]; do
        _hook_file=$gpulane_folder/.came/$_hook_earlier
        cat "$_hook_file.notes" "$_hook_file.out" | gpulane_streamed_attempts "$_hook_token" || exit
        grep -qx closed "$_hook_file.notes" || { [ -n "$_hook_is_streamed" ] && [ -e "$_hook_file.out" ]; } ||
            echo unknown
        _hook_earlier=$((_hook_earlier + 1))
    done 2>/dev/null
)

# Goes on from the task's last attempt, past all the numbers that an unknown start may have used.
recall_task() {
    [ "$_hook_start" -gt 0 ] || return 0
    # shellcheck disable=SC2046
    set -- $(awk -v task="$gpulane_task" -v attempt="$gpulane_attempt" -v retries="$_hook_retries" '
        $1 == "unknown" { attempt += retries + 1 }
        $1 == task { attempt = $2 + 1; failures += $3; resumes += $4 }
        END { print attempt, failures + 0, resumes + 0 }' "$gpulane_folder/.attempts")
    gpulane_attempt=$1 gpulane_failures=$2 gpulane_resumes=$3
}

act_on_review() (
    cd "$gpulane_folder/.came" || exit
    export LC_ALL=C
    review_unit >../.review || exit
    while read -r _hook_word _hook_rest; do
        _hook_file=${_hook_rest#./}
        # shellcheck disable=SC2086
        case $_hook_word in
            ended) gpulane_recall_exit $_hook_rest ;;
            resume)
                wc -c <"$_hook_file" >"../tasks/${_hook_file%%.*}.had" &&
                    mv "$_hook_file" "../tasks/${_hook_file%%.*}.tar" ;;
            # HTCondor can't delete a file on the submit host, but it can empty one.
            stale) true >"$_hook_going/$_hook_file" ;;
            lost) true >../.lost ;;
        esac || exit
    done <../.review
    cd .. && rm -rf .came
)

# Prints what the unit's folder says:
#   ended TASK ATTEMPT CODE TIME   the task must not run again
#   lost                           the files of such a task never reached the submit host
#   resume FILE                    the newest whole archive of a task that has yet to end
#   stale FILE                     an archive that is broken, or not its task's newest
review_unit() {
    {
        wc -c ./*.tar ./*.home | sed 's/^ */file /'
        # A task on its own runs again if its end came only in the stream, and so without its files.
        { cat ./*.notes; [ -z "$_hook_is_pack" ] || cat ./*.out; } | gpulane_streamed_exits "$_hook_token"
    } 2>/dev/null | awk '
        $1 == "file" {
            if (split(substr($3, 3), name, ".") < 3) next
            key = name[1] " " name[2]
            if (name[3] == "home") { home[key] = 1; next }
            if ($2 > 0) archive[$3] = name[1]
            if ($2 != name[3]) next
            home[key] = 1
            if (!(name[1] in newest) || name[2] + 0 > number[name[1]]) {
                newest[name[1]] = $3; number[name[1]] = name[2] + 0
            }
            next
        }
        {
            ended[$1] = 1; print "ended", $1, $2, $3, $4
            if ($5 == "carried" && !(($1 " " $2) in home)) print "lost"
        }
        END {
            for (file in archive)
                if (file != newest[archive[file]]) print "stale", file
                else if (!(archive[file] in ended)) print "resume", file
        }'
}

# A job that was given no card must not claim one, as it would on an empty offer.
offered_gpus() {
    set -- "${CUDA_VISIBLE_DEVICES:-${_CONDOR_AssignedGPUs:-none}}"
    [ -z "$_hook_name_pattern" ] || _hook_named=$(cards_of_the_model "$1" 2>/dev/null)
    printf %s "${_hook_named:-$1}"
}

# Prints those of these cards that the machine's ad calls by a name that the job asked for. A claim
# that is used again may hold others too.
cards_of_the_model() {
    _hook_pattern=$_hook_name_pattern awk -v offer="$1" '
        function value(name) {
            if (!match(tolower($0), "[[; ]" name " = \"[^\"]*")) return ""
            return substr($0, RSTART + length(name) + 5, RLENGTH - length(name) - 5)
        }
        value("id") != "" && tolower(value("devicename")) !~ ENVIRON["_hook_pattern"] {
            other[value("id")]
        }
        END {
            for (i = 1; i <= split(offer, card, /[, ]+/); i++)
                if (!(card[i] in other || "CUDA" card[i] in other || substr(card[i], 1, 12) in other))
                    printf "%s%s", (printed++ ? "," : ""), card[i]
        }' "${_CONDOR_MACHINE_AD:-.machine.ad}"
}

# Links to the files that the job's own transfer_input_files has brought.
after_inputs() {
    [ -n "$_hook_has_own_transfers" ] || return 0
    for _hook_file in ../../*; do
        case ${_hook_file##*/} in
            launch.sh | launch.[0-9]*.sh | secrets.sh | inputs | data | followed | tasks | work | outgoing) ;;
            tmp | var_tmp | _condor_* | running.[0-9]*.[0-9]*) ;;
            *) [ -e "${_hook_file##*/}" ] || ln -s "$_hook_file" . ;;
        esac
    done
}

# Keeps the notes that a later start needs in a file too, since the stream may lose its end.
on_record() {
    case $1 in start | carried | retry | resume | exit) gpulane_print_note "$@" >>"$_hook_notes" ;; esac
    case $1 in retry | resume) _hook_cut_task=${gpulane_is_cut:+$gpulane_task} ;; esac
}

# A task's share of the bytes that the site lets one start send home. Outputs may take more.
archive_room() {
    [ -n "$_hook_most_bytes" ] || return 0
    _hook_free=$((_hook_most_bytes - _hook_carried))
    [ "$_hook_archive_task" != "$gpulane_task" ] || _hook_free=$((_hook_free + _hook_archive_bytes))
    _hook_share=$((_hook_free / $(gpulane_tasks_left)))
    # The others get their turn in a later start.
    [ -z "$_hook_requeues" ] || [ -z "$gpulane_timed_out" ] || _hook_share=$_hook_free
    _hook_least=$((${gpulane_output_bytes:-0} * 11 / 10 + 65536))
    [ "$_hook_share" -ge "$_hook_least" ] || _hook_share=$_hook_least
    echo $((_hook_share < _hook_free ? _hook_share : _hook_free > 0 ? _hook_free : 0))
}

# Whether an unfinished task's archive has been cut to less than the task came with. What is missing
# is then likely its checkpoint.
is_worse_than_before() {
    [ -n "$gpulane_is_cut" ] && [ "$gpulane_code$gpulane_stopping" != 0 ] || return
    set -- "${gpulane_archive%.tar}.had"
    [ -f "$1" ] && [ $(($(wc -c <"$gpulane_archive"))) -lt $(($(cat "$1"))) ]
}

# Puts the archive where HTCondor takes it from, in place of the task's earlier one. Its name holds
# its size, which tells a whole one from one that broke off on its way.
hand_in() {
    if is_worse_than_before; then
        gpulane_warn "it keeps the folder of an earlier attempt"
        rm -f "$gpulane_archive"
        return
    fi
    if [ "$_hook_archive_task" = "$gpulane_task" ]; then
        rm -f "$_hook_archive"
        _hook_carried=$((_hook_carried - _hook_archive_bytes))
    fi
    _hook_archive_bytes=$(($(wc -c <"$gpulane_archive"))) _hook_archive_task=$gpulane_task
    _hook_archive=$_hook_going/$gpulane_task.$gpulane_attempt.$_hook_archive_bytes.tar
    _hook_carried=$((_hook_carried + _hook_archive_bytes))
    gpulane_note carried "$_hook_archive_bytes"
    mv -f "$gpulane_archive" "$_hook_archive"
}

# Sends a small archive in the stream too, if more tasks follow in the pack. The stream reaches the
# submit host at once, while HTCondor moves files only when a start ends.
after_task() {
    [ "$_hook_archive_task" = "$gpulane_task" ] && [ -z "$gpulane_stopping" ] || return 0
    [ -n "$_hook_is_streamed" ] && [ "$(gpulane_tasks_left)" -gt 1 ] || return 0
    [ "$_hook_streamed" -lt "$_hook_stream_budget" ] || _hook_small_bytes=$_hook_tiny_bytes
    [ "$_hook_archive_bytes" -le "$_hook_small_bytes" ] || return 0
    _hook_streamed=$((_hook_streamed + _hook_archive_bytes))
    gpulane_stream_archive "$_hook_archive"
}

# The gate reads a unit's exit code, and must not open after a task whose files were lost.
after_unit() {
    [ ! -e "$gpulane_folder/.lost" ] || gpulane_status=125
    [ -z "$_hook_requeues" ] || keep_requeue_code_apart
    echo closed >>"$_hook_notes"
}

on_exit() {
    finish_tails
}

# Starts one rank, whose number is _s_rank: its streams, its variables and its program.

# Sets _s_path to the file that a pattern such as out.%j.%2t names for this rank. It is empty for
# srun's own stream.
_s_find_file() {
    case $1 in
        "" | all | - | "$_s_rank") _s_path=""; return ;;
        none) _s_path=/dev/null; return ;;
        *[!0-9]*) ;;
        *) _s_path=/dev/null; return ;;
    esac
    _s_path=$(_s_pattern=$1 awk -v rank="$_s_rank" -v host="${_s_host%%.*}" -v user="$(id -un 2>/dev/null)" 'BEGIN {
        rest = ENVIRON["_s_pattern"]
        value["j"] = value["A"] = value["J"] = ENVIRON["SLURM_JOB_ID"]; value["a"] = "4294967294"
        if ("SLURM_ARRAY_TASK_ID" in ENVIRON) {
            value["A"] = ENVIRON["SLURM_ARRAY_JOB_ID"]; value["a"] = ENVIRON["SLURM_ARRAY_TASK_ID"]
        }
        value["b"] = substr(value["a"], length(value["a"])); value["s"] = ENVIRON["SLURM_STEP_ID"]
        value["t"] = rank; value["n"] = 0; value["N"] = host; value["u"] = user
        value["x"] = ENVIRON["SLURM_JOB_NAME"]; value["%"] = "%"
        if (!gsub(/\\/, "", rest)) while (match(rest, /%[0-9]*[%AJNabjnstux]/)) {
            letter = substr(rest, RSTART + RLENGTH - 1, 1); text = value[letter]
            width = letter ~ /[%Nux]/ ? 0 : substr(rest, RSTART + 1, RLENGTH - 2) + 0
            while (length(text) < width && length(text) < 10) text = "0" text
            printf "%s%s%s", substr(rest, 1, RSTART - 1), text, (letter == "J" ? "." value["s"] : "")
            rest = substr(rest, RSTART + RLENGTH)
        }
        print rest
    }')
    # Slurm opens a file of each rank or node in the ranks' folder, and any other in its own.
    case $_s_path/$1 in
        /*) ;;
        *%[tnN]* | *%[0-9][tnN]*) _s_path=${_s_folder:-.}/$_s_path ;;
    esac
}

# Makes each rank's output files, before any rank writes to one that they share.
_s_make_files() {
    _s_rank=0
    while [ "$_s_rank" -lt "$_s_ranks" ]; do
        for _s_item in "$_s_output" "$_s_error"; do
            _s_find_file "$_s_item"
            case $_s_path:$_s_open_mode in
                :* | /dev/std* | /dev/fd/*) ;;
                *:[aA] | *:append) true >>"$_s_path" ;;
                *) true >"$_s_path" ;;
            esac || _s_fail 1 "error: Could not open output file $_s_path"
        done
        _s_rank=$((_s_rank + 1))
    done
}

# Copies its input, with the rank before each line. It outlasts signals, for the rank's last words.
_s_label() {
    trap "" TERM HUP USR1 USR2
    while IFS= read -r _s_line || [ -n "$_s_line" ]; do
        printf "%${#_s_last}d: %s\n" "$_s_rank" "$_s_line"
    done
}

# Points this shell's output and error at the rank's files.
_s_open_outputs() {
    _s_find_file "$_s_output"
    [ -z "$_s_path" ] || exec >>"$_s_path"
    if [ -n "$_s_error" ]; then _s_find_file "$_s_error"; fi
    [ -z "$_s_path" ] || exec 2>>"$_s_path"
}

# Does what --export says. Slurm's variables and the task's own always stay.
_s_export_variables() {
    _s_rest=$_s_export, _s_kept=" "
    case ,$_s_rest in ,, | *,[Aa][Ll][Ll],*) _s_keeps_all=1 ;; *) _s_keeps_all="" ;; esac
    while _s_item=${_s_rest%%,*}; [ -n "$_s_rest" ]; do
        case $_s_item in
            *=\"* | *=\'*) # a value in quotes may hold commas
                _s_name=${_s_item%%=*} _s_rest=${_s_rest#*=}
                _s_quote=${_s_rest%"${_s_rest#?}"} _s_rest=${_s_rest#?}
                _s_item=$_s_name=${_s_rest%%"$_s_quote"*} _s_rest=${_s_rest#*"$_s_quote"} ;;
        esac
        _s_rest=${_s_rest#*,} _s_name=${_s_item%%=*}
        _s_kept="$_s_kept$_s_name "
        case $_s_name in "" | [0-9]* | *[!A-Za-z0-9_]* | "$_s_item") continue ;; esac
        [ -n "$_s_keeps_all" ] && eval "[ -n \"\${$_s_name+set}\" ]" || export "${_s_item?}"
    done
    [ -z "$_s_keeps_all" ] || return 0
    for _s_name in $(awk 'BEGIN { for (name in ENVIRON) if (name ~ /^[A-Za-z_][A-Za-z0-9_]*$/) print name }'); do
        case $_s_name in
            SLURM* | GPULANE_* | _gpulane_* | *_VISIBLE_DEVICES | CUDA_DEVICE_ORDER | *MASTER_PORT | TMPDIR) ;;
            *) case $_s_kept in *" $_s_name "*) ;; *) unset "$_s_name" 2>/dev/null ;; esac ;;
        esac
    done
}

# Runs --task-prolog, and does what its lines say.
_s_run_task_prolog() {
    _s_rest=$("$_s_task_prolog" </dev/null) || _s_fail 1 "error: TaskProlog failed"
    while IFS= read -r _s_line; do
        _s_item=${_s_line#* }
        case $_s_line in
            "export "*=*) export "${_s_item?}" ;;
            "unset "*) unset "$_s_item" ;;
            "print "*) printf "%s\n" "$_s_item" ;;
        esac
    done <<LINES
$_s_rest
LINES
}

# Prints this rank's line of a --multi-prog file as quoted words, or fails if it has none.
_s_program_of_rank() {
    awk -v rank="$_s_rank" -v q="'" '
        function put() { printf " %s%s%s", q, word, q; word = ""; has_word = 0 }
        { while (sub(/\\$/, "") && (getline more) > 0) $0 = $0 more }
        /^#/ || NF < 2 { next }
        {
            offset = $1 == "*" ? rank : -1; before = 0
            for (i = 1; i <= split($1, ranges, ",") && offset < 0; i++) {
                last = split(ranges[i], ends, "-")
                if (rank >= ends[1] + 0 && rank <= ends[last] + 0) offset = before + rank - ends[1]
                before += ends[last] - ends[1] + 1
            }
            if (offset < 0) next
            sub(/^[ \t]*[^ \t]+/, "")
            for (i = 1; i <= length($0); i++) {
                c = substr($0, i, 1); pair = substr($0, i, 2)
                if (c == q) { is_quoted = !is_quoted; has_word = 1; continue }
                if (!is_quoted && c ~ /[ \t]/) { if (has_word) put(); continue }
                if (!is_quoted && c == "\\") c = substr($0, ++i, 1)
                else if (!is_quoted && (pair == "%t" || pair == "%o")) { c = pair == "%t" ? rank : offset; i++ }
                word = word (c == q ? q "\\" q q : c); has_word = 1
            }
            if (has_word) put()
            is_found = 1
            exit
        }
        END { exit !is_found }' <"$1"
}

# Replaces this process with the rank's program. Arguments: the command.
_s_become_rank() {
    export SLURM_PROCID="$_s_rank" SLURM_LOCALID="$_s_rank"
    { read -r SLURM_TASK_PID _s_rest </proc/self/stat && export SLURM_TASK_PID; } 2>/dev/null
    _s_give_gpus
    # Seeing this, Open MPI 4 aborts for lack of Slurm's PMI, which one rank can do without.
    if [ "$_s_ranks" -eq 1 ] && command -v orted >/dev/null; then unset SLURM_STEP_ID; fi
    if [ -n "$_s_is_multi" ]; then
        _s_rest=$(_s_program_of_rank "$1")
        shift
        eval "set -- $_s_rest \"\$@\""
    fi
    if [ -n "$_s_folder" ] && ! CDPATH="" cd -- "$_s_folder" 2>/dev/null; then
        _s_say "error: couldn't chdir to $_s_folder: going to /tmp instead"
        cd /tmp || exit
    fi
    [ -z "$_s_task_prolog" ] || _s_run_task_prolog
    # Slurm looks along PATH and then in the folder. A shell's own commands don't count.
    _s_program=$1 _s_rest=$PATH:.:
    case $1 in */*) _s_rest="" ;; *) _s_program="" ;; esac
    while [ -z "$_s_program" ] && [ -n "$_s_rest" ]; do
        _s_item=${_s_rest%%:*} _s_rest=${_s_rest#*:}
        if [ -f "${_s_item:=.}/$1" ] && [ -x "$_s_item/$1" ]; then _s_program=$_s_item/$1; fi
    done
    [ -e "$_s_program" ] || _s_fail 2 "error: execve(): $1: No such file or directory"
    if [ -d "$_s_program" ] || [ ! -x "$_s_program" ]; then
        _s_fail 13 "error: execve(): $1: Permission denied"
    fi
    _s_export_variables
    shift
    exec "$_s_program" "$@"
}

# Asks after jobs and collects their sandboxes. DIRAC's commands print their errors as output.
# shellcheck disable=SC2030,SC2031

# Prints the ids of the jobs in a group. The group's name holds the token.
members() {
    if ! said=$(dirac-wms-select-jobs --JobGroup="$1" --Date=2000-01-01 --Maximum=0 2>&1) ||
        echo "$said" | grep -q "Can't select"; then
        echo "$said" >&2
        return 1
    fi
    echo "$said" | grep -x '[0-9,]*' | tr , '\n' | sort -n
}

# As `members`, for a group that has other jobs too. Arguments: the group, and the jobs' label.
labelled() {
    ids=$(members "$1") || return
    [ -n "$ids" ] || return 0
    said=$(echo "$ids" | xargs dirac-wms-job-get-jdl 2>&1) || { echo "$said" >&2; return 1; }
    echo "$said" | awk -v label="$2" '/^[{]/ { is_ours = 0 }
        /^[{ ].GpulaneJob.:/ { is_ours = index($0, "\047" label "\047") }
        /^[{ ].JobID.:/ && is_ours { gsub(/[^0-9]/, ""); print }'
}

# Arguments: a list, then words. Prints the words that are in the list.
among() {
    list=$1
    shift
    printf '%s\n' "$list" -- "$@" |
        awk '$0 == "--" { is_word = 1; next } !is_word { listed[$0] } is_word && $0 in listed'
}

ids_where() {
    echo "$states" | awk -F '[= ]' -v pattern="$1" '$1 == "JobID" && $0 ~ pattern { print $2 }'
}

# Arguments: the options that name the groups, then ids. Sets `states`. Asking by group leaves
# strangers out, but it fails for an empty group and misses jobs that have rested for 30 days.
# Asking by id is the way out, and sets `doubt`.
query() {
    by_group=$1 doubt=1
    shift
    # shellcheck disable=SC2086
    if [ -n "$by_group" ] && states=$(dirac-wms-job-status $by_group 2>&1) &&
        [ "$(among "$(ids_where .)" "$@" | wc -l)" -eq $# ]; then
        doubt=
    elif ! states=$(echo "$@" | xargs dirac-wms-job-status 2>&1); then
        echo "$states" >&2
        exit 1
    fi
    echo "$states"
}

# Arguments: the ids whose sandboxes `follow` collects even if their jobs are killed.
await() {
    awaited=$*
    echo "awaited $awaited"
}

# Arguments: a job's folder, token and group, then its ids. Says which of them are its own, and
# collects those that have ended.
# shellcheck disable=SC2046,SC2086
follow() {
    folder=$1 token=$2 group=$3
    shift 3
    if [ -n "$doubt" ]; then
        own=$(members "$group") || exit
        set -- $(among "$own" "$@")
    fi
    echo own "$token" "$@"
    ended=$(ids_where ' Status=(Done|Completed|Failed);' &&
        among "$(ids_where ' Status=Killed;')" $awaited)
    collect "$folder" $(among "$ended" "$@") || exit
}

# Arguments: a job's folder and group, then ids whose sandboxes may have arrived since they ended.
# Prints those that are still missing.
# shellcheck disable=SC2046,SC2086
collect_late() {
    folder=$1 group=$2
    shift 2
    ids=$(cd "$folder" 2>/dev/null && uncollected "$@")
    [ -n "$ids" ] || return 0
    own=$(members "$group") && collect "$folder" $(among "$own" $ids) >/dev/null || return
    cd "$folder" && uncollected $ids
}

uncollected() {
    for id do [ -e "records/.$id" ] || echo "$id"; done
}

# Arguments: the job's folder, then ids. A sandbox's files go where a launcher on a shared disk
# would have put them, the record last. A file named for the id says that it is all there.
collect() (
    cd "$1" 2>/dev/null && shift || exit 0
    ids=$(uncollected "$@")
    [ -n "$ids" ] || exit 0
    # DIRAC passes over, in silence, a job whose folder is there already.
    draft=$(mktemp -d "$PWD/.sandboxes.XXXXXX") || exit
    trap 'rm -rf "$draft"' EXIT
    echo "$ids" | xargs dirac-wms-job-attributes >"$draft/attributes" 2>&1 &
    echo "$ids" | PYTHONUNBUFFERED=1 xargs dirac-wms-job-get-output -D "$draft" 2>&1 |
        tee "$draft/said"
    wait
    for id in $(rescheduled <"$draft/attributes"); do
        for log in "$draft/$id"/[0-9]*.err; do
            [ ! -f "$log" ] || echo "gpulane: DIRAC rescheduled this job. If it had" \
                "started before, the log and the files of that run are lost" >>"$log"
        done
    done
    for id in $ids; do
        grep -qF "retrieved in $draft/$id/" "$draft/said" || continue
        bring tasks -name '[0-9]*.out' -o -name '[0-9]*.err' -o -name '[0-9]*.tar' &&
            bring records -name '[0-9]*.*[0-9]' && : >"records/.$id" || exit
    done
)

rescheduled() {
    awk '{ value = $2; gsub(/[^0-9]/, "", value) }
        $1 ~ /.JobID.:$/ { id = value } $1 ~ /.RescheduleCounter.:$/ && value + 0 { print id }'
}

bring() {
    into=$1
    shift
    find "$draft/$id" -maxdepth 1 -type f \( "$@" \) -exec sh -c 'mv -f "$@" "$0"' "$into" {} +
}

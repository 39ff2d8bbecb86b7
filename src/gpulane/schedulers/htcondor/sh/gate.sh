# Lets the job with the label $1 start once the jobs that it follows have succeeded.
follower="GpulaneJob == \"$1\""

# Runs the command, with the job's cluster in $cluster. A schedd that is down or busy is asked
# again, until the job is no longer there.
insist() {
    while :; do
        if cluster=$(condor_q -constraint "$follower" -af ClusterId) &&
            { [ -n "$cluster" ] || cluster=$(condor_q -factory -constraint "$follower" -af ClusterId); }; then
            [ -n "$cluster" ] || exit 0
            "$@" && return
        fi
        sleep 10
    done
}

# By its id, since a constraint would leave out the jobs that HTCondor has yet to make.
edit() {
    for each in $(printf '%s\n' "$cluster" | uniq); do condor_qedit "$each" "$@" || return; done
}

# Arguments: the job's id, its event log, its number of units.
follow() {
    pause=1
    while :; do
        left=$(awk -v left="$3" '
            previous ~ /^005 / { if (/return value 0\)/) good[unit] = 1; else failed = 1 }
            /^009 / { failed = 1 }
            { previous = $0; unit = $2 }
            END { for (unit in good) left--; print failed ? "failed" : left }' "$2")
        case $left in
            0) return ;;
            failed | '') give_up "job $1, which it follows, did not succeed" ;;
        esac
        sleep $((pause / 10 + 1))
        [ "$pause" -ge 300 ] || pause=$((pause + 1))
    done
}

give_up() {
    insist condor_rm -reason "$1" -constraint "$follower"
    exit 0
}

# Makes followed.tar, and has the job ask for room for it.
take_outputs() {
    said=$(/bin/sh ./gather.sh 2>&1) ||
        give_up "the outputs of the jobs that it follows can't be gathered: $(echo "$said" | head -n 1)"
    insist edit GpulaneFollowedMB $(($(wc -c <followed.tar) / 1048576))
}

# Reads the node's cards, and finds those among the scheduler's offer that fit the task.
# A card is written INDEX=UUID, where INDEX is what CUDA_VISIBLE_DEVICES should hold.

# Runs nvidia-smi, with its errors among its output.
gpulane_nvidia_smi() {
    # A card whose firmware has stopped makes nvidia-smi hang.
    if command -v timeout >/dev/null; then set -- timeout -s KILL 60 nvidia-smi "$@"
    else set -- nvidia-smi "$@"; fi
    # BusyBox's timeout leaves a watcher for a second, which would hold the record open.
    "$@" 2>&1 </dev/null 8>&-
}

# Sets _gl_table and _gl_listing to what nvidia-smi says of the cards, or sets gpulane_problem.
_gl_read_cards() {
    # Drivers before 510 don't know compute_cap.
    for _gl_field in compute_cap index; do
        _gl_table=$(gpulane_nvidia_smi --query-gpu=index,uuid,memory.total,$_gl_field,name \
            --format=csv,noheader,nounits)
        case $_gl_table in *', GPU-'*) _gl_listing=$(gpulane_nvidia_smi -L); return 0 ;; esac
    done
    gpulane_problem="the task asked for a GPU, but on $gpulane_host nvidia-smi says: $_gl_table"
    return 1
}

_gl_check_cuda() {
    [ "$_gl_cuda" -gt 0 ] || return 0
    _gl_runs=$(gpulane_nvidia_smi |
        sed -n 's/.*CUDA[A-Z ]*Version *: *\([0-9]*\.[0-9]*\).*/\1/p' | head -n 1)
    [ -z "$_gl_runs" ] || [ $((${_gl_runs%.*} * 100 + ${_gl_runs#*.})) -ge "$_gl_cuda" ] && return 0
    gpulane_problem="the task needs $_gl_need, but the driver on $gpulane_host runs only CUDA $_gl_runs"
    return 1
}

# Prints the offered cards that fit, smallest first. With no offer, every card is considered.
_gl_fitting() {
    printf '%s\n' "$_gl_listing" "$_gl_table" |
        _gl_offer=$_gl_offered _gl_pattern=$_gl_models awk -F ', ' \
            -v memory="$_gl_least_mib" -v low="$_gl_least_capability" -v high="$_gl_most_capability" '
        function offered(number, uuid,    i) {
            for (i = 1; i <= offers; i++)
                if (offer[i] == number "" || offer[i] ~ /^GPU-/ && index(uuid, offer[i]) == 1) return 1
            return !offers
        }
        BEGIN {
            offers = split(ENVIRON["_gl_offer"], offer, ",")
            for (i = 1; i <= offers; i++) if (offer[i] ~ /^MIG-/) print 0, 0, offer[i] "=" offer[i]
        }
        /^GPU [0-9]+:/ { split($0, words, /[ :]/); card = words[2] }
        /^ +MIG / { sliced[card] = 1; unsafe = 1 }
        /^Unable to determine/ { unsafe = 1 }
        $2 ~ /^GPU-/ && $1 ~ /^[0-9]+$/ && offered($1, $2) {
            if (($1 in sliced) && !offers) next
            if ($3 ~ /^[0-9]/ && $3 + 0 < memory) next
            if (split($4, part, ".") == 2 && (part[1] * 100 + part[2] < low || part[1] * 100 + part[2] > high)) next
            if (tolower($5) !~ ENVIRON["_gl_pattern"]) next
            print $3 + 0, $1, (unsafe ? $2 : $1) "=" $2
        }' | sort -k 1,1n -k 2,2n | cut -d ' ' -f 3
}

# Gives the task these cards.
_gl_use_cards() {
    _gl_devices='' _gl_uuids=''
    for _gl_card in $(printf '%s\n' "$@" | sort -n); do
        _gl_devices=${_gl_devices:+$_gl_devices,}${_gl_card%%=*}
        case ${_gl_card#*=} in GPU-* | MIG-*) _gl_uuids=${_gl_uuids:+$_gl_uuids,}${_gl_card#*=} ;; esac
    done
}

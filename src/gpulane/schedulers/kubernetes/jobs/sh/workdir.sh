# Keeps what a task writes in its image's own working folder, where its program expects to run.
# It needs courier.sh. $_own/workdir is a link to that folder, if tasks run there.
# shellcheck disable=SC2154,SC2016

is_system_folder() {
    case $1 in /bin | /boot | /dev | /etc | /gpulane | /lib | /lib32 | /lib64 | /libx32 | /proc) ;;
        /root | /run | /sbin | /sys | /tmp | /usr | /var) ;; *) return 1 ;; esac
}

# Decides whether tasks run in the image's working folder. The root of a plain image holds nothing
# that a program could want, so its tasks get a folder of their own, unless they are a manifest's.
choose_workdir() {
    if [ "$PWD" = / ] && [ ! -e $_given/written.sh ]; then
        for entry in /*; do
            is_system_folder "$entry" || [ -z "$(ls -A "$entry")" ] || { ln -s / $_own/workdir; return; }
        done
    else
        ln -s "$PWD" $_own/workdir
    fi
}

# FOLDER: goes there, with the files that earlier attempts left in the task's folder.
enter_workdir() {
    [ -L $_own/workdir ] || return 0
    cd "$($_own/busybox readlink $_own/workdir)" || return
    # What lies on a volume lasts by itself.
    [ ! -e $_own/entered ] && [ "$($_own/busybox stat -c %d .)" = "$($_own/busybox stat -c %d /)" ] || return 0
    : >$_own/entering && (cd "$1" && changed_files 0) | copy_files "$1" "$PWD" &&
        mv $_own/entering $_own/entered
}

# TIME: names, for xargs, the files of the current folder that have changed since then.
changed_files() {
    set -- "$1" . -xdev
    [ "$PWD" != / ] || for entry in /*; do
        ! is_system_folder "$entry" && [ "$entry" != /opt ] || set -- "$@" -path ".$entry" -prune -o
    done
    since=$1 && shift
    $_own/busybox find "$@" \( -type f -o -type l \) -exec $_own/busybox stat -c '%Z %z|%n//' {} + 2>/dev/null |
        LC_ALL=C $_own/busybox awk -v since="$since" '
            !/\/\/$/ { held = held $0 "\n"; next }
            { line = held substr($0, 1, length($0) - 2); held = ""; split(line, time, "[ .]") }
            (time[1] "." time[4]) + 0 >= since + 0 {
                name = substr(line, index(line, "|") + 1)
                gsub(/[^A-Za-z0-9_.\/-]/, "\\\\&", name); print name
            }'
}

# FROM TO [OPTION]: copies the files that its input names.
copy_files() (
    cd "$1" && $_own/busybox xargs -r $_own/busybox sh -c \
        'option=$1; shift; exec /gpulane/run/busybox cp -pPf $option --parents "$@" "$0"' "$2" "${3-}"
)

# FOLDER [OPTION]: copies there what the task has written.
copy_written() (
    since=$($_own/busybox stat -c '%Y %y' $_own/entered | $_own/busybox awk -F '[ .]' '{ print $1 "." $4 }')
    cd "$($_own/busybox readlink $_own/workdir)" && mkdir -p "$1" &&
        changed_files "$since" | copy_files . "$@"
)

# Replaces the task's folder with what it has written in the image's, when it has ended.
collect_workdir() {
    [ -e $_own/entered ] && mv "$gpulane_work" $_own/before || return 0
    if ! _hook_said=$(copy_written "$gpulane_work" 2>&1); then
        gpulane_warn "not all that it wrote could be kept: $(printf '%s\n' "$_hook_said" | head -n 1)"
        gpulane_merge $_own/before "$gpulane_work" old
    fi
    gpulane_remove $_own/before
}

# TASK: makes $_own/view a job's folder for a client to read, which holds no archive to unpack.
show_task() {
    mkdir -p $_own/view/work && cd $_own/view || return
    [ ! -e ../inputs ] || [ -e inputs ] || ln -s ../inputs .
    for name in "$1.wrote" "$1.given"; do [ -L "work/$name" ] || ln -s "../../work/$name" work; done
    if [ -e $_own/entered ] && [ -e "$_own/work/$1" ]; then
        [ ! -L "work/$1" ] || rm "work/$1"
        copy_written "$_own/view/work/$1" -u 2>/dev/null # Files may come and go meanwhile.
    elif [ ! -e "work/$1" ]; then
        ln -sf "../../work/$1" work
    fi
    return 0
}

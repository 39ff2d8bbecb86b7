# Finds a task's GPUs where its pilot runs it in a container, as DIRAC's Singularity computing element
# does. That element drops CUDA_VISIBLE_DEVICES, lets variables named DIRAC_* through, and gives the
# job a /tmp and a /run of its own, so no other job would see the launcher's locks on cards.

# Takes a name for each card in the host's network, which the element doesn't hide, and keeps them
# until the launcher ends. Arguments: the launcher's process, then the cards.
_hook_holding='
import os, socket, sys, time
def taken(card):
    name = socket.socket(socket.AF_UNIX)
    for _ in range(20):  # the job before this one may only just have ended
        try:
            return name.bind("\0gpulane-" + card) or name
        except OSError:
            time.sleep(0.2)
    sys.exit(1)
names = [taken(card) for card in sys.argv[2:]]
if not os.fork():
    while os.path.exists("/proc/" + sys.argv[1]):
        time.sleep(0.2)
'

is_contained() {
    [ -n "${APPTAINER_CONTAINER-}${SINGULARITY_CONTAINER-}" ] || [ -f /tmp/dirac_container.sh ]
}

find_own_cards() {
    if [ -z "${CUDA_VISIBLE_DEVICES-}" ] && [ -n "${DIRAC_CUDA_VISIBLE_DEVICES-}" ]; then
        export CUDA_VISIBLE_DEVICES="$DIRAC_CUDA_VISIBLE_DEVICES"
    fi
    [ "$_hook_gpus" -gt 0 ] || return 0
    _hook_asked='the task asked for a GPU, but its pilot runs it in a container'
    if [ ! -e /dev/nvidiactl ] && [ ! -e /dev/kfd ]; then
        gpulane_problem="$_hook_asked that has none. The site must add --nv to DIRAC's ContainerOptions"
    elif [ -n "$_hook_hands_over" ]; then
        find_driver
        [ -n "${CUDA_VISIBLE_DEVICES-}" ] || take_all_cards
    fi
}

# Only an image that Apptainer has built looks where --nv puts the driver.
find_driver() {
    case :${LD_LIBRARY_PATH-}: in *:/.singularity.d/libs:*) return ;; esac
    [ ! -e /.singularity.d/libs/libcuda.so.1 ] ||
        export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/.singularity.d/libs"
}

# With no word from the pilot, the cards in sight can be the task's own only if it asked for them all.
take_all_cards() {
    # shellcheck disable=SC2046
    set -- $(gpulane_nvidia_smi --query-gpu=uuid --format=csv,noheader | grep '^GPU-')
    _hook_advice='The site must confine devices, or have its pilots set DIRAC_CUDA_VISIBLE_DEVICES'
    if [ $# -gt "$_hook_gpus" ]; then
        gpulane_problem="$_hook_asked that shows $# cards, and doesn't say which are its own. $_hook_advice"
    elif [ $# -gt 0 ] &&
        ! "$(command -v python3 || echo python)" -c "$_hook_holding" $$ "$@" </dev/null >/dev/null 2>&1; then
        gpulane_problem="$_hook_asked, and another job may hold the same cards. $_hook_advice"
    fi
}

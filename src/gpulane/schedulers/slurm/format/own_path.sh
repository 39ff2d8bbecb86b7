# For a script that asks scontrol for its own path, which Slurm gives as that of gpulane's script.
if [ -n "${BASH-}" ] && [ -f "$_gpulane_command" ]; then
    scontrol() {
        command scontrol "$@" | awk '
            match($0, /Command=.*\/job[.][0-9]+[.]sbatch( [0-9]+)?/) {
                $0 = substr($0, 1, RSTART + 7) ENVIRON["_gpulane_command"] substr($0, RSTART + RLENGTH)
            }
            { print }'
        return "${PIPESTATUS[0]}"
    }
    export -f scontrol
fi

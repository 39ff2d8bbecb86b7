# Stands in for scontrol, which scripts and trainers ask for the names of the job's nodes.
case $* in
    "show hostname"*) uname -n ;;
    *) echo "scontrol: no Slurm here" >&2; exit 1 ;;
esac

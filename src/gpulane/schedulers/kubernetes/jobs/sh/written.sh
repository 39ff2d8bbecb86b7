# Becomes a manifest's own command, whose words pod.sh has noted. job_manifest.py has the mark.

echo $$ >/gpulane/run/first
eval "set -- $(PATH=$PATH:/gpulane/run/tools LC_ALL=C sed "s/@gpulane-task@/$GPULANE_TASK/g" /gpulane/run/words)"
exec "$@"

-- The filter in sbatch, salloc and srun, which alone know how a request was spelt. The pool puts
-- REFUSED, the names of the options that the site refuses, above this.

function slurm_cli_pre_submit(options, offset)
    -- A step takes its options from the job's variables, and is not a submission.
    if options.type == "srun" and os.getenv("SLURM_JOB_ID") then return slurm.SUCCESS end
    for _, name in ipairs(REFUSED) do
        if options[name] ~= nil then
            slurm.log_error("this site does not accept --%s", name)
            return slurm.ERROR
        end
    end
    return slurm.SUCCESS
end

function slurm_cli_setup_defaults(options, is_early)
    return slurm.SUCCESS
end

function slurm_cli_post_submit(offset, job_id, step_id)
    return slurm.SUCCESS
end

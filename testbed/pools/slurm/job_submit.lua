-- The controller's filter. The pool puts DEMANDS, the names of the rules in force, above this.
local rules = {}

function rules.account(job)
    if job.account == nil then return "name your account with --account" end
end

function rules.time_limit(job)
    if job.time_limit == slurm.NO_VAL then return "give a time limit with --time" end
end

-- Releases spell a request as gres:gpu:2, gres/gpu:2 or gres/gpu=2, and a type comes after "gpu:".
function rules.gpu_type(job)
    for _, field in ipairs({"tres_per_job", "tres_per_node", "tres_per_socket", "tres_per_task"}) do
        for request in (job[field] or ""):gmatch("[^,]+") do
            request = request:gsub("^gres[:/]", "")
            if request == "gpu" or request:match("^gpu[:=]0*[1-9]%d*$") then
                return "a GPU request must name a type, such as gpu:t4:1"
            end
        end
    end
end

function slurm_job_submit(job, partitions, uid)
    for _, name in ipairs(DEMANDS) do
        local refusal = rules[name](job)
        if refusal then
            slurm.log_user("%s", refusal)
            return slurm.ERROR
        end
    end
    return slurm.SUCCESS
end

function slurm_job_modify(request, job, partitions, uid)
    return slurm.SUCCESS
end

name: spirals
command: [torchrun, train.py]
python: pyproject.toml  # the packages to install
inputs: [.]             # copied for each job, without what git ignores
data: [dataset/]        # only read, so all jobs share one copy
outputs: [weights.pt]   # brought back at the end
gpus: 2
time: 24h
grace: 5m               # SIGTERM comes this long before the time is up
resume: 10              # how often to go on after that

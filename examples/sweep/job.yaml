# From this folder: gpulane run job.yaml [--on TARGET]
# Then, with the best rate first: gpulane results fit --sort loss
version: 1
name: fit
command: [python3, fit.py, "{{lr}}"]
gpus: 1
time: 5m
sweep: {lr: [0.01, 0.03, 0.1, 0.3, 0.6, 0.8]}
inputs: [fit.py]
outputs: [result.json]

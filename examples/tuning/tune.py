"""Tune a model with Optuna, with a trial on each GPU at all times.

python tune.py --on slurm --workers 4 --trials 100
"""

import argparse
import random
from concurrent.futures import FIRST_COMPLETED, wait

import optuna
from optuna.trial import TrialState

import gpulane


def train(lr, momentum):
    """Stands for your training. It runs on a worker, and gives the loss."""
    noise, weight, velocity = random.Random(0), 0.0, 0.0
    for _ in range(50):
        velocity = momentum * velocity + 2 * (weight - 3) + noise.gauss(0, 0.1)
        weight -= lr * velocity
        if abs(weight) > 1e6:
            raise FloatingPointError("the training has diverged")
    return (weight - 3) ** 2


def suggest(trial):
    """The arguments of `train`. The trial itself stays here, with the study."""
    return {
        "lr": trial.suggest_float("lr", 1e-4, 3, log=True),
        "momentum": trial.suggest_float("momentum", 0, 0.99),
    }


def optimize(study, executor, train, suggest, *, trials, workers):
    """Ask for a new trial whenever one ends. One that raises, dies or gives NaN only fails."""
    running = {}
    try:
        while trials or running:
            while trials and len(running) < workers:
                trial, trials = study.ask(), trials - 1
                running[executor.submit(train, **suggest(trial))] = trial
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                trial = running.pop(future)
                if error := future.exception():
                    print(f"trial {trial.number} failed: {error!r}")
                    study.tell(trial, state=TrialState.FAIL)
                else:
                    study.tell(trial, future.result())
    finally:  # after Ctrl-C, a stored study is left with no trial that runs for ever
        for future, trial in running.items():
            future.cancel()
            study.tell(trial, state=TrialState.FAIL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on", help="the target")
    parser.add_argument("--workers", type=int, default=4, help="trials at once, on one GPU each")
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument(
        "--storage", help="such as sqlite:///study.db, to go on with the study later"
    )
    arguments = parser.parse_args()

    study = optuna.create_study(
        study_name="tuning",
        storage=arguments.storage,
        load_if_exists=True,
        # It steers clear of the trials that are still running.
        sampler=optuna.samplers.TPESampler(constant_liar=True),
    )
    with gpulane.Executor(arguments.on, max_workers=arguments.workers, gpus=1) as executor:
        optimize(
            study, executor, train, suggest, trials=arguments.trials, workers=arguments.workers
        )
    print(f"best: {study.best_value:.3g} with {study.best_params}")


if __name__ == "__main__":
    main()

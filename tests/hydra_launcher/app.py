"""A Hydra app with all that a launcher might lose. Each run does what `do` names."""

import json
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

import helper
import hydra
import models.wide  # noqa: F401
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import OmegaConf

log = logging.getLogger(__name__)
OmegaConf.register_new_resolver("twice", lambda number: 2 * number)
LOCK = threading.Lock()


class Net:
    def __init__(self, width):
        self.width = width


class Marks(Callback):
    def on_job_end(self, config, job_return, **_):
        Path(config.hydra.runtime.output_dir, "ended").write_text(job_return.status.name)


class OwnError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def unused():
    return LOCK


def width_of(net):
    return net.width


@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(cfg):
    own = HydraConfig.get()
    folder = Path(own.runtime.output_dir)
    log.info(f"doing {cfg.do}")
    net = pickle.loads(pickle.dumps(hydra.utils.instantiate(cfg.net)))
    seen = {
        "num": own.job.num,
        "id": own.job.id,
        "pid": os.getpid(),
        "gpus": os.environ["GPULANE_GPU_UUIDS"],
        "cwd": os.getcwd(),
        "width": net.width,
        "helper": helper.WORD,
        "models": helper.MODELS,
        "beside": Path(__file__).with_name("helper.py").exists(),
        "original": Path(hydra.utils.to_absolute_path("helper.py")).exists(),
        "env": dict(os.environ),
        "argv": sys.argv[1:],
    }
    (folder / "seen.json").write_text(json.dumps(seen))
    if cfg.do == "raise":
        raise ValueError("the loss is nan")
    if cfg.do == "own_error":
        raise OwnError(1, 2)
    if cfg.do == "die" or (cfg.do == "raise_then_die" and os.environ["GPULANE_ATTEMPT"] == "2"):
        os.kill(os.getpid(), signal.SIGKILL)
    if cfg.do == "raise_then_die":
        raise KeyError("only the first attempt")
    if cfg.do == "exit":
        sys.exit(cfg.x)
    if cfg.do == "stray":
        Path("stray.txt").write_text("mine")
    if cfg.do == "spawn":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            log.info(f"the child says {pool.apply(width_of, [net])}")
    if cfg.do == "lock":
        return {"loss": 0.5, "lock": threading.Lock()}
    while cfg.do == "wait" and not Path(cfg.go).exists():
        time.sleep(0.05)
    return (cfg.x - 3) ** 2


if __name__ == "__main__":
    main()

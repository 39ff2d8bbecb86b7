"""Trains a line on the CPU, and has each rank print what it ended with.

Arguments: the number of devices, and how many such trainings must be running before any goes on.
"""

import os
import sys
import time
from pathlib import Path

import lightning
import torch

DEVICES, TRAININGS = int(sys.argv[1]), int(sys.argv[2])


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1, bias=False)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)

    def on_train_start(self):
        if TRAININGS > 1:
            Path(f"began.{os.environ['GPULANE_TASK']}").touch()
            while len(list(Path().glob("began.*"))) < TRAININGS:
                time.sleep(0.1)

    def training_step(self, batch):
        # The ranks aim at 2 and at 4, so they reach 3 only by sharing their gradients.
        return (self.layer(batch) - 2 * (self.global_rank + 1)).square().mean()

    def on_train_end(self):
        weight = self.layer.weight.item()
        os.write(
            1, f"rank {self.global_rank} of {self.trainer.world_size}: {weight:.1f}\n".encode()
        )
        self.trainer.strategy.barrier()  # the task ends with rank 0


trainer = lightning.Trainer(
    accelerator="cpu", devices=DEVICES, max_epochs=1, barebones=True, use_distributed_sampler=False
)
trainer.fit(Line(), torch.utils.data.DataLoader(torch.ones(4, 1)))
os._exit(0)  # Lightning leaves gloo's threads running, and they may abort an orderly exit

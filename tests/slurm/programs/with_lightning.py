"""Trains on two nodes until it is requeued, and then for one more step. Lightning does all that concerns Slurm."""

import json
import os
import time
from pathlib import Path

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        if "SLURM_RESTART_COUNT" in os.environ and not self.trainer.should_stop:
            environment = type(self.trainer.strategy.cluster_environment).__name__
            facts = {"first_step": self.global_step, "world": self.trainer.world_size, "node": self.trainer.node_rank}
            Path(f"result-{self.global_rank}").write_text(json.dumps({"environment": environment, **facts}))
            self.trainer.should_stop = True
        elif self.global_step > 1:
            Path(f"training-{self.global_rank}").write_text("yes")
            # Lightning's signal handlers wait for all ranks. They deadlock if one rank has gone on to exchange its
            # gradients (Lightning's issue 21406), so both ranks stay in this step until they are told to end.
            while not self.trainer.received_sigterm:
                time.sleep(0.1)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=1, num_nodes=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(100, 2)))

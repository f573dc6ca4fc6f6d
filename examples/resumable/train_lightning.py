"""A PyTorch Lightning job that can be stopped and resumed. It stops at the end of an epoch.

    duetto submit --resumable --stop-signal USR1 --grace 5m --gpus 1 -- python train_lightning.py checkpoint.ckpt

Use USR1: on SIGTERM, Lightning ends the run in the middle of an epoch, and a DataLoader's workers die.
"""

import argparse
from pathlib import Path

import lightning
import torch

from duetto import job


class Resumable(lightning.Callback):
    """Reports the progress, and ends the training early when Duetto asks for that."""

    def setup(self, trainer, module, stage):
        job.should_stop()  # The first call catches the signal, also for the workers that are forked later.

    def on_train_epoch_end(self, trainer, module):
        job.progress(trainer.current_epoch + 1, trainer.max_epochs)
        # The processes of a distributed run must all stop after the same epoch.
        trainer.should_stop |= trainer.strategy.reduce_boolean_decision(job.should_stop(), all=False)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))

    def training_step(self, inputs):
        return torch.nn.functional.mse_loss(self.layers(inputs), inputs.sin().sum(1, keepdim=True))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a file that every node can reach")
    parser.add_argument("--epochs", type=int, default=100)
    options = parser.parse_args()

    torch.manual_seed(0)
    model = Regression()
    batches = torch.utils.data.DataLoader(torch.randn(512, 8), batch_size=64, num_workers=1, persistent_workers=True)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=options.epochs, callbacks=[Resumable()], **quiet)
    trainer.fit(model, batches, ckpt_path=options.checkpoint if options.checkpoint.exists() else None)
    trainer.save_checkpoint(options.checkpoint)
    if trainer.current_epoch == options.epochs:
        print(f"the weights sum to {sum(weights.sum().item() for weights in model.parameters())}")


if __name__ == "__main__":
    main()

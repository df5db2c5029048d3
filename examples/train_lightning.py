"""Train a tiny model with Lightning. Run it again to resume, on any number of ranks.

python examples/train_lightning.py data/web/train checkpoints --devices 2
"""

import argparse
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from tokenmill import TokenLoader
from tokenmill.lightning import TokenDataModule

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("checkpoints", type=Path)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--save-every", type=int, default=20)
parser.add_argument("--seq-len", type=int, default=64)
parser.add_argument("--batch-size", type=int, default=4, help="for each rank")
parser.add_argument("--vocab-size", type=int, default=50257)
parser.add_argument("--devices", type=int, default=1)
args = parser.parse_args()


class Model(LightningModule):
    def __init__(self, vocab_size):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(vocab_size, 32), nn.Linear(32, vocab_size))

    def training_step(self, batch, _):
        loss = nn.functional.cross_entropy(self.layers(batch["input_ids"]).mT, batch["labels"])
        self.print(f"step {self.global_step + 1} loss {loss.item():.3f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.03)


data = TokenDataModule(TokenLoader(args.data, args.seq_len, args.batch_size, shift_labels=True))
saving = ModelCheckpoint(
    args.checkpoints, "last", every_n_train_steps=args.save_every, enable_version_counter=False
)
trainer = Trainer(
    devices=args.devices,
    max_steps=args.steps,
    callbacks=[saving],
    logger=False,
    enable_progress_bar=False,
)
torch.manual_seed(0)
checkpoint = args.checkpoints / "last.ckpt"
trainer.fit(Model(args.vocab_size), data, ckpt_path=checkpoint if checkpoint.exists() else None)

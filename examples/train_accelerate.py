"""Train a tiny model with Accelerate. Run it again to resume, on any number of ranks.

torchrun --nproc-per-node 2 examples/train_accelerate.py data/web/train checkpoints
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

from tokenmill import TokenLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("checkpoints", type=Path)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--save-every", type=int, default=20)
parser.add_argument("--seq-len", type=int, default=64)
parser.add_argument("--batch-size", type=int, default=4, help="for each rank")
parser.add_argument("--vocab-size", type=int, default=50257)
args = parser.parse_args()

loader = TokenLoader(args.data, args.seq_len, args.batch_size, shift_labels=True)

accelerator = Accelerator(cpu=not torch.cuda.is_available())
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(args.vocab_size, 32), nn.Linear(32, args.vocab_size))
# The loader stays out of prepare(): it already gives each rank its own share.
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.03))
accelerator.register_for_checkpointing(loader)
if args.checkpoints.exists():
    accelerator.load_state(args.checkpoints, map_location="cpu")

while loader.step < args.steps:  # each pass is an epoch
    for batch in loader:
        ids, labels = (batch[name].to(accelerator.device) for name in ("input_ids", "labels"))
        loss = nn.functional.cross_entropy(model(ids).mT, labels)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"step {loader.step} loss {loss.item():.3f}")
        if loader.step % args.save_every == 0:
            accelerator.save_state(args.checkpoints)
        if loader.step == args.steps:
            break

accelerator.end_training()

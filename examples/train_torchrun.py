"""Train a tiny model with plain PyTorch. Run it again to resume, on any number of ranks.

torchrun --nproc-per-node 2 examples/train_torchrun.py data/web/train checkpoints
"""

import argparse
import os
from pathlib import Path

import torch
from torch import distributed, nn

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

# It finds its rank when it is first read, so it may be made before the process group.
loader = TokenLoader(args.data, args.seq_len, args.batch_size, shift_labels=True)

torch.manual_seed(0)
model = trained = nn.Sequential(nn.Embedding(args.vocab_size, 32), nn.Linear(32, args.vocab_size))
if "RANK" in os.environ:
    distributed.init_process_group("gloo")
    trained = nn.parallel.DistributedDataParallel(model)
is_first_rank = not distributed.is_initialized() or distributed.get_rank() == 0
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)

parts = {"model": model, "optimizer": optimizer, "loader": loader}
checkpoint = args.checkpoints / "last.pt"
if checkpoint.exists():
    for name, state in torch.load(checkpoint).items():
        parts[name].load_state_dict(state)


def save():
    args.checkpoints.mkdir(parents=True, exist_ok=True)
    unfinished = checkpoint.with_suffix(".tmp")
    torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
    unfinished.replace(checkpoint)


while loader.step < args.steps:  # each pass is an epoch
    for batch in loader:
        loss = nn.functional.cross_entropy(trained(batch["input_ids"]).mT, batch["labels"])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if is_first_rank:
            print(f"step {loader.step} loss {loss.item():.3f}")
            if loader.step % args.save_every == 0:
                save()  # the loader's state is the same on every rank
        if loader.step == args.steps:
            break

if distributed.is_initialized():
    distributed.destroy_process_group()

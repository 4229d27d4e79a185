"""Trains a small language model on a sequence that is sharded across ranks.

    torchrun --standalone --nproc-per-node 2 examples/train_sharded.py

Rank 0 then trains the same model alone, and prints the two loss curves side by side.
"""

import argparse
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

import sdpa
from sdpa.distributed import ring_attention, shard

VOCABULARY, WIDTH, HEADS, LAYERS, BATCH = 32, 64, 4, 2, 4

Attention = Callable[..., Tensor]


class Block(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        # The only line that mixes positions, so the only one that communicates.
        heads = self.attention(query, key, value, causal=True, dropout_p=0.1)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, length: int, attention: Attention) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(length, WIDTH)
        self.blocks = nn.Sequential(*[Block(attention) for _ in range(LAYERS)])
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.positions(positions)))


def draw_text(length: int, device: torch.device) -> Tensor:
    """Each sequence has four letters of its own, which only attention to earlier ones can tell."""
    letters = torch.randint(VOCABULARY, (BATCH, 4))
    return letters.gather(1, torch.randint(4, (BATCH, length))).to(device)


def train(steps: int, length: int, device: torch.device, sharded: bool) -> list[float]:
    torch.manual_seed(0)  # The same weights and the same text on every rank.
    model = Model(length, ring_attention if sharded else sdpa.attention).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2)
    losses = []
    for _ in range(steps):
        text = draw_text(length + 1, device)
        # Targets are shifted, and positions counted, before the sequence is cut.
        batch = [text[:, :-1], text[:, 1:], torch.arange(length, device=device)[None]]
        tokens, targets, positions = [shard(each, 1) for each in batch] if sharded else batch
        logits = model(tokens, positions)
        loss = nn.functional.cross_entropy(logits.mT, targets, reduction="sum") / (BATCH * length)
        optimiser.zero_grad()
        loss.backward()
        loss = loss.detach()
        if sharded:  # Each rank has its own tokens' terms of the loss and of every gradient.
            for terms in (loss, *[parameter.grad for parameter in model.parameters()]):
                dist.all_reduce(terms)
        optimiser.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--length", type=int, default=384, help="a multiple of twice the ranks")
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    sharded = train(arguments.steps, arguments.length, device, sharded=True)
    dist.destroy_process_group()

    if rank == 0:
        alone = train(arguments.steps, arguments.length, device, sharded=False)
        print(f"step  {ranks:2} ranks  one process")
        for step, losses in enumerate(zip(sharded, alone, strict=True)):
            print(f"{step:4}  {losses[0]:8.5f}  {losses[1]:11.5f}")


if __name__ == "__main__":
    main()

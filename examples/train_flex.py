"""Trains a small language model on packed documents, with a learned relative bias.

    python examples/train_flex.py

Each document repeats a random word of five letters. The model has no other sense of position than
its bias, so it must learn to look 4, 9 or 14 tokens back, where the next letter stands.
"""

import argparse

import torch
from torch import Tensor, nn

from sdpa.flex_attention import BlockMask, create_block_mask, flex_attention

VOCABULARY, WIDTH, HEADS, BATCH = 32, 64, 4, 4
WORD, FARTHEST = 5, 15


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.bias = nn.Parameter(torch.zeros(HEADS, FARTHEST + 1))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def add_bias(self, score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score + self.bias[h, (i - j).clamp(max=FARTHEST)]

    def forward(self, tokens: Tensor, mask: BlockMask) -> Tensor:
        x = self.tokens(tokens)
        query, key, value = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = flex_attention(query, key, value, self.add_bias, mask)
        return self.head(x + heads.transpose(1, 2).flatten(2))


def draw_text(length: int) -> tuple[Tensor, Tensor, BlockMask]:
    """The tokens, the letter that follows each in its document, and the documents' mask."""
    document = (torch.rand(BATCH, length) < 1 / 100).cumsum(1)
    words = torch.randint(VOCABULARY, (BATCH, length + 1, WORD))
    entries, positions = torch.arange(BATCH)[:, None], torch.arange(length)
    tokens, following = (words[entries, document, (positions + step) % WORD] for step in (0, 1))

    def own_document(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (document[b, i] == document[b, j]) & (j <= i)

    return tokens, following, create_block_mask(own_document, BATCH, None, length, length, "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=512)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = Model()
    weights = [each for each in model.parameters() if each is not model.bias]
    optimizer = torch.optim.Adam([{"params": weights}, {"params": [model.bias], "lr": 0.1}], 3e-3)
    for step in range(1, arguments.steps + 1):
        tokens, following, mask = draw_text(arguments.length)
        loss = nn.functional.cross_entropy(model(tokens, mask).mT, following)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 20 == 0:
            print(f"step {step:4}  loss {loss.item():.3f}")
    print("Each head's favourite distance:", *model.bias.argmax(1).tolist())


if __name__ == "__main__":
    main()

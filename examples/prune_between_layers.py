"""Prunes two images of different sizes between the layers of a small random transformer."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastkern.pruning import packed_to_padded, prune_visual_tokens, rater_attention, select_raters

PATCHES, WORDS, WIDTH, HEADS = (196, 64), 12, 64, 4
SHARES_KEPT = (0.7, 0.5, 0.35, 0.2)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x: Tensor, key_mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the new tokens, and the queries and keys `(batch, heads, tokens, width)`."""
        heads = self.qkv(self.norm(x)).unflatten(2, (3 * HEADS, -1)).transpose(1, 2)
        query, key, value = heads.chunk(3, 1)
        mixed = F.scaled_dot_product_attention(query, key, value, key_mask[:, None, None])
        x = x + mixed.transpose(1, 2).flatten(2)
        return x + self.mlp(self.norm(x)), query, key


@torch.no_grad()
def run(blocks: list[Block], images: list[Tensor], text: Tensor) -> Iterator[list[list[int]]]:
    """After each layer, yields the patches that are left of each image `(patches, width)`."""
    visual = nn.utils.rnn.pad_sequence(images, batch_first=True)
    origins = torch.arange(visual.shape[1], device=text.device).repeat(len(images), 1)
    is_real = origins < origins.new_tensor([len(image) for image in images])[:, None]
    raters = select_raters(visual, text, visual_mask=is_real)

    for block, share in zip(blocks, SHARES_KEPT, strict=True):
        patches, key_mask = visual.shape[1], F.pad(is_real, (0, WORDS), value=True)
        x, query, key = block(torch.cat([visual, text], 1), key_mask)
        visual, text = x[:, :patches], x[:, patches:]
        attention = rater_attention(
            query[:, :, patches:], key, raters, key_mask=key_mask, causal=False
        )
        keep = [int(share * len(image)) for image in images]
        tokens, offsets, positions = prune_visual_tokens(
            visual, attention[..., :patches], raters, visual_mask=is_real, keep=keep, merge="mean"
        )
        visual, is_real = packed_to_padded(tokens, offsets)
        origins = origins.gather(1, packed_to_padded(positions[:, None], offsets)[0][..., 0])
        yield [row[real].tolist() for row, real in zip(origins, is_real, strict=True)]


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    blocks = [Block().to(device) for _ in SHARES_KEPT]
    images = [torch.randn(patches, WIDTH).to(device) for patches in PATCHES]
    text = torch.randn(len(images), WORDS, WIDTH).to(device)

    for layer, kept in enumerate(run(blocks, images, text)):
        print(f"after layer {layer}: {[len(patches) for patches in kept]} visual tokens")
    *_, alone = run(blocks, images[1:], text[1:])
    print("patches left of the small image, padded:", kept[1])
    print("patches left of the small image, alone:", alone[0])


if __name__ == "__main__":
    main()

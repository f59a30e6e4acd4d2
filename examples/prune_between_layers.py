"""Prunes image tokens between the layers of a small transformer with random weights."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from fastkern.pruning import packed_to_padded, prune_visual_tokens, select_raters

BATCH, PATCHES, WORDS, WIDTH, LAYERS = 2, 196, 12, 64, 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, num_heads=4, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(
        self, visual: Tensor, text: Tensor, is_real: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The new visual and text tokens, and the text's attention to the image."""
        x, patches = torch.cat([visual, text], 1), visual.shape[1]
        is_padding = nn.functional.pad(~is_real, (0, WORDS))
        mixed, attention = self.attention(*[self.norm(x)] * 3, key_padding_mask=is_padding)
        x = x + mixed + self.mlp(self.norm(x + mixed))
        return x[:, :patches], x[:, patches:], attention[:, patches:, :patches]


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    visual, text = (torch.randn(BATCH, n, WIDTH, device=device) for n in (PATCHES, WORDS))
    origins = torch.arange(PATCHES, device=device).repeat(BATCH, 1)
    is_real = torch.ones_like(origins, dtype=torch.bool)
    raters = select_raters(visual, text)

    for layer in range(LAYERS):
        visual, text, attention = Block().to(device)(visual, text, is_real)
        # Padding gets no attention, so it is the first to go. Its zeros add nothing to a cluster.
        tokens, offsets, positions = prune_visual_tokens(
            visual * is_real[..., None], attention, raters
        )
        visual, is_kept = packed_to_padded(tokens, offsets)
        positions = packed_to_padded(positions[:, None], offsets)[0][..., 0]
        origins, is_real = origins.gather(1, positions), is_kept & is_real.gather(1, positions)
        print(f"after layer {layer}: {is_real.sum(1).tolist()} visual tokens")
    print("patches left of the first image:", origins[0][is_real[0]].tolist())


if __name__ == "__main__":
    main()

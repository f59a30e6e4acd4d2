"""Which of a prompt's tokens are still in the decoder. Sizes are kept on the host."""

from __future__ import annotations

import torch
from torch import Tensor

from fastkern.pruning import PrunedTokens

# A token's role. The question is the text after the last image: only that sees every image.
PADDING, TEXT, VISUAL, QUESTION = range(4)


def take(rows: Tensor, index: Tensor) -> Tensor:
    """Picks `index` `(batch, N)` along the sequence of `rows` `(batch or 1, S, ...)`."""
    index = index.to(rows.device)
    if len(rows) > 1:
        index = index + rows.shape[1] * torch.arange(len(rows), device=rows.device)[:, None]
    # Indexing by two tensors would move single elements, at a quarter of the speed.
    return rows.flatten(0, 1).index_select(0, index.flatten()).view(*index.shape, *rows.shape[2:])


def _align_right(chosen: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Returns each row's chosen indices, left-padded with other ones, and which are chosen."""
    is_chosen, index = chosen.byte().sort(dim=1, stable=True)
    start = chosen.shape[1] - width
    return index[:, start:], is_chosen[:, start:].bool()


def _trailing(mask: Tensor) -> Tensor:
    """Marks the run of True that ends each row."""
    return mask.flip(-1).cumprod(-1).flip(-1).bool()


class Prompt:
    """The tokens of one forward call. Making it waits for the GPU once.

    Attributes:
        roles: `(batch, L)`: the role of each token that is left.
        positions: `(batch, L)`: its index among the call's tokens.
        is_visual: bool `(batch, S)`: the call's visual tokens, dropped or not.
        original_counts: Each item's visual tokens at first.
        visual_counts: Those that are left.
        common_text: How many of the last columns are text in every item. Pruning leaves them be.
        has_padded_past: Whether the cache held padding before the call.
    """

    def __init__(self, is_visual: Tensor, attention_mask: Tensor) -> None:
        batch, length = is_visual.shape
        past = attention_mask.shape[1] - length
        is_real = attention_mask[:, past:]
        self.is_visual = is_visual & is_real
        is_question = _trailing(~self.is_visual) & self.is_visual.any(1, keepdim=True)
        roles = torch.where(self.is_visual, VISUAL, torch.where(is_question, QUESTION, TEXT))
        self.roles = roles.where(is_real, PADDING)
        self.positions = torch.arange(length, device=roles.device).expand(batch, -1)

        on_host = torch.cat([attention_mask[:, :past], self.roles], dim=1).cpu().numpy()
        self.has_padded_past = not on_host[:, :past].all()
        on_host = on_host[:, past:]
        is_text = (on_host == TEXT) | (on_host == QUESTION)
        self.common_text = int(is_text.all(0)[::-1].cumprod().sum())
        self.original_counts: list[int] = (on_host == VISUAL).sum(1).tolist()
        self.visual_counts = self.original_counts
        self._text_counts: list[int] = is_text.sum(1).tolist()
        self._question_counts: list[int] = (on_host == QUESTION).sum(1).tolist()
        for item in range(batch):
            if self.visual_counts[item] and not self._question_counts[item]:
                raise ValueError(
                    f"token pruning needs text after the last image, but item {item} ends in a "
                    "visual token; a prefill in chunks cannot be pruned"
                )

    @property
    def _lengths(self) -> list[int]:
        return [sum(counts) for counts in zip(self._text_counts, self.visual_counts, strict=True)]

    @property
    def is_padded(self) -> bool:
        return min(self._lengths) < self.roles.shape[1]

    def visual(self) -> tuple[Tensor, Tensor]:
        """The visual tokens' indices `(batch, V)`, and which of those are no padding."""
        return _align_right(self.roles == VISUAL, max(self.visual_counts))

    def question(self) -> tuple[Tensor, Tensor]:
        """The question's indices `(batch, T)`, and which of those are no padding."""
        return _align_right(self.roles == QUESTION, max(self._question_counts))

    def shorten(
        self,
        hidden: Tensor,
        visual_index: Tensor,
        pruned: PrunedTokens,
        counts: list[int],
        has_clusters: bool,
    ) -> tuple[Tensor, Tensor]:
        """Leaves the text and the `pruned` tokens, `counts` in each item, padded on the left.

        Returns the hidden states that are left, and the index that each had before.
        """
        device = self.roles.device
        rows = torch.arange(len(pruned.positions), device=device)
        items = torch.searchsorted(pruned.cu_seqlens[1:].to(device), rows, right=True)
        slots = items * hidden.shape[1] + visual_index[items, pruned.positions.to(device)]
        roles = self.roles.where(self.roles != VISUAL, PADDING)
        roles = roles.flatten().index_fill(0, slots, VISUAL).view(roles.shape)
        if has_clusters:
            merged = hidden.flatten(0, 1).index_copy(0, slots.to(hidden.device), pruned.tokens)
            hidden = merged.view(hidden.shape)

        self.visual_counts = counts
        index, _ = _align_right(roles != PADDING, max(self._lengths))
        self.roles, self.positions = roles.gather(1, index), self.positions.gather(1, index)
        return take(hidden, index), index

    def restore(self, hidden: Tensor) -> Tensor:
        """Returns `hidden` at the call's own length, with zeros for what was dropped."""
        batch, length = self.is_visual.shape
        real = hidden.where((self.roles != PADDING)[..., None].to(hidden.device), 0)
        items = torch.arange(batch, device=hidden.device)[:, None]
        whole = hidden.new_zeros(batch, length, hidden.shape[2])
        return whole.index_put_((items, self.positions.to(hidden.device)), real)

    def kept(self) -> Tensor:
        """Marks the visual tokens that are left among the call's tokens: bool `(batch, S)`."""
        return torch.zeros_like(self.is_visual).scatter_(1, self.positions, self.roles == VISUAL)

"""A causal language model's own calibration text, and its quality on a text."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import GenerationConfig

from fastkern.codec.calibration.teacher import draw_classes
from fastkern.codec.calibration.working_copy import device_of, working_copy
from fastkern.runtime.checks import as_count

CALIBRATION_TOKENS = 24576
LENGTH, SEQUENCES_PER_BATCH = 256, 4
_SEQUENCES_AT_ONCE = 48
# Tokenizers number their tokens roughly by frequency, and a rare one starts gibberish.
_COMMON_TOKENS = 8192
_LOGIT_ROWS_AT_ONCE = 128


def adds_bos_token(tokenizer: Any) -> bool:
    return bool(tokenizer("").input_ids[:1] == [tokenizer.bos_token_id])


def _draw(banned: Tensor, generator: torch.Generator, _: Tensor, logits: Tensor) -> Tensor:
    """Scores that leave one token for each row. `generate` would draw from the global state."""
    allowed = logits[:, : len(banned)].masked_fill(banned, -math.inf)
    if not allowed.amax(1).isfinite().all():
        raise ValueError("model must give finite logits, got NaN or infinite ones")
    return torch.zeros_like(logits).scatter_(1, draw_classes(allowed, generator)[:, None], 1.0)


@torch.no_grad()
def sample_text(
    model: nn.Module,
    tokenizer: Any,
    tokens: int = CALIBRATION_TOKENS,
    seed: int = 0,
    *,
    progress: bool = True,
) -> list[Tensor]:
    """Lets a causal language model write its own calibration text.

    Each sequence starts at a random common token and goes on at temperature 1, with no special
    token but those that the tokenizer puts first.

    Args:
        model: A causal language model of transformers. On a CPU, a copy runs in fp32.
        tokenizer: The model's.
        tokens: The most tokens to give, 3 or more.
        seed: Chooses the text. The global random state is not touched.
        progress: Shows a bar on stderr.

    Returns:
        Batches of token ids on the CPU, each up to `(4, 256)`, for `calibration=`.

    Raises:
        TypeError: `tokens` or `seed` is no integer.
        ValueError: Either is out of range, or the model's logits are not finite.
    """
    tokens = as_count("tokens", tokens, min=3)
    generator = torch.Generator().manual_seed(as_count("seed", seed, min=0))
    model = working_copy(model)
    device, config = device_of(model), model.config.get_text_config()  # type: ignore[operator, union-attr]
    length = min(tokens, LENGTH, getattr(config, "max_position_embeddings", LENGTH))
    ids = torch.arange(min(len(tokenizer), config.vocab_size))
    special = [id for id, token in tokenizer.added_tokens_decoder.items() if token.special]
    banned = torch.isin(ids, torch.tensor(special, dtype=ids.dtype))
    common = ids[~banned][:_COMMON_TOKENS]
    starts = common[torch.randint(len(common), (tokens // length, 1), generator=generator)]
    if adds_bos_token(tokenizer):
        starts = F.pad(starts, (1, 0), value=tokenizer.bos_token_id)
    options = {
        "logits_processor": [partial(_draw, banned.to(device), generator)],
        "max_new_tokens": length - starts.shape[1],
        "use_cache": True,
    }
    # The model's own settings, such as a penalty on repeats, would bend its distribution.
    model.generation_config = GenerationConfig()
    sequences = [
        model.generate(start, attention_mask=torch.ones_like(start), **options).cpu()  # type: ignore[operator]
        for start in tqdm(
            starts.to(device).split(_SEQUENCES_AT_ONCE), "Sampling text", disable=not progress
        )
    ]
    return list(torch.cat(sequences).split(SEQUENCES_PER_BATCH))


class Quality(NamedTuple):
    """How well a quantised language model predicts a text.

    Attributes:
        dense_perplexity: That of the model that it was made from.
        perplexity: Its own.
        kl: The KL divergence from the dense model's predictions to its own, in nats a token.
    """

    dense_perplexity: float
    perplexity: float
    kl: float


def _logits(model: nn.Module, tokens: Tensor) -> tuple[Tensor, ...]:
    logits: Tensor = model(input_ids=tokens.to(device_of(model)), use_cache=False).logits
    return torch.split(logits[:, :-1].flatten(0, 1), _LOGIT_ROWS_AT_ONCE)


@torch.no_grad()
def evaluate(model: nn.Module, dense: nn.Module, batches: Iterable[Tensor]) -> Quality:
    """Compares a quantised causal language model with the dense one.

    Args:
        model: The quantised model. On a CPU, a copy runs in fp32.
        dense: The model that it was made from, on any device.
        batches: Token ids `(batch, length)`, without padding. Every token but a row's first counts.

    Returns:
        Both perplexities, and the KL divergence.

    Raises:
        ValueError: No row has two tokens.
    """
    model, dense = working_copy(model), working_copy(dense)
    dense_loss = loss = kl = 0.0
    count = 0
    for tokens in batches:
        labels = tokens[:, 1:].flatten().split(_LOGIT_ROWS_AT_ONCE)
        parts = zip(_logits(model, tokens), _logits(dense, tokens), labels, strict=True)
        for logits, dense_logits, label in parts:
            found = logits.float().log_softmax(1)
            expected = dense_logits.to(found).log_softmax(1)
            dense_loss += F.nll_loss(expected, label.to(found.device), reduction="sum").item()
            loss += F.nll_loss(found, label.to(found.device), reduction="sum").item()
            kl += F.kl_div(found, expected, reduction="sum", log_target=True).item()
            count += len(label)
    if not count:
        raise ValueError("batches must hold a row of 2 tokens or more, got none")
    return Quality(math.exp(dense_loss / count), math.exp(loss / count), kl / count)

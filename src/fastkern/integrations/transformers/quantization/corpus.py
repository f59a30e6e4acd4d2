"""Reads a user's text or JSON Lines file as token ids."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import torch
import torch.nn.functional as F
from jinja2 import TemplateError
from torch import Tensor

from fastkern.integrations.transformers.quantization.text import (
    LENGTH,
    SEQUENCES_PER_BATCH,
    adds_bos_token,
)

_JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
# More than any tokenizer averages, so that a large file need not be read to its end.
_MAX_CHARACTERS_PER_TOKEN = 32


def read_tokens(path: Path, tokenizer: Any, limit: int, field: str = "text") -> list[int]:
    """The file's first `limit` tokens. An end-of-sequence token parts the records of JSON Lines."""
    tokens: list[int] = []
    characters = limit * _MAX_CHARACTERS_PER_TOKEN
    try:
        with path.open(encoding="utf-8-sig") as file:
            if path.suffix.lower() not in _JSON_SUFFIXES:
                return _encode(file.read(characters), tokenizer)[:limit]
            for record in _records(file, tokenizer, field, characters):
                if tokens and record and tokenizer.eos_token_id is not None:
                    tokens.append(tokenizer.eos_token_id)
                tokens += record
                if len(tokens) >= limit:
                    break
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be saved as UTF-8 text ({error.reason})") from error
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    return tokens[:limit]


def _encode(text: str, tokenizer: Any, is_chat: bool = False) -> list[int]:
    if "\0" in text:
        raise ValueError("it must be saved as UTF-8 text, but holds NUL characters")
    # JSON can spell half a surrogate pair, for which tokenizers have no clear error.
    text.encode()
    # Text that spells a special token stays text, unless the chat template wrote it.
    options = {"add_special_tokens": False, "split_special_tokens": not is_chat, "verbose": False}
    return list(tokenizer(text.strip(), **options).input_ids)


def _records(file: TextIO, tokenizer: Any, field: str, characters: int) -> Iterator[list[int]]:
    for number, line in enumerate(file, 1):
        if not line.strip():
            continue
        try:
            text, is_chat = _text_of(json.loads(line), tokenizer, field)
            yield _encode(text[:characters], tokenizer, is_chat)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {number} must be one whole JSON value, as in JSON Lines in UTF-8, "
                f"got {line[:40].rstrip()!r} ({error.msg} at column {error.colno})"
            ) from error
        except (ValueError, TypeError, TemplateError) as error:
            raise ValueError(f"line {number}: {error}") from error


def _text_of(record: object, tokenizer: Any, field: str) -> tuple[str, bool]:
    """Also says whether the text is a chat template's."""
    if isinstance(record, dict):
        if (key := field if field in record else "messages") not in record:
            raise ValueError(
                f"expected the key {field!r} or 'messages', got {list(record)}; "
                "name the key that holds the text with --field"
            )
        record = record[key]
    if isinstance(record, str):
        return record, False
    if record and isinstance(record, list) and all(map(_is_message, record)):
        return tokenizer.apply_chat_template(record, tokenize=False), True
    raise ValueError(
        f"expected a string, or a list of messages with a role and content, got {record!r:.60}"
    )


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and {"role", "content"} <= value.keys()


def as_batches(tokens: list[int], tokenizer: Any, max_length: int = LENGTH) -> list[Tensor]:
    """Cuts the tokens into rows, which start as the tokenizer starts a text. None is padded."""
    has_start = adds_bos_token(tokenizer)
    length = min(max_length, LENGTH) - has_start
    whole = len(tokens) - len(tokens) % length
    batches = list(torch.tensor(tokens[:whole]).view(-1, length).split(SEQUENCES_PER_BATCH))
    batches = [batch for batch in (*batches, torch.tensor([tokens[whole:]])) if batch.numel() > 1]
    return [F.pad(batch, (int(has_start), 0), value=tokenizer.bos_token_id) for batch in batches]

"""Measures what token pruning does to SmolVLM's answers, for docs/vision-language.md.

`tuning` tries the candidates for the defaults. `report` measures the defaults on other images.
"""

from __future__ import annotations

import argparse
import hashlib
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
from PIL import Image
from pruning_questions import KINDS, Question, make_questions
from tabulate import tabulate
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from fastkern.integrations.transformers import enable_token_pruning
from fastkern.integrations.transformers.pruning import forward

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGES = {"tuning": 120, "report": 240}
BATCH = 20
FEATURES = Path.home() / ".cache" / "fastkern" / "smolvlm-features"

Keep = float | dict[int, float]
BUDGETS = (0.5, 0.35, 0.25)
WEIGHTS = {f"attention_weight={w}": {"attention_weight": w} for w in (0, 0.1, 0.2, 0.5, 1)}
METHODS = {
    "defaults": {},
    "random": {"attention_weight": 0, "recycle_fraction": 0},
    "top-k": {"attention_weight": 1, "recycle_fraction": 0},
    "SparseVLM": {"attention_weight": 1, "recycle_fraction": 0.5},
    "0.2 with clusters": {"attention_weight": 0.2, "recycle_fraction": 0.5},
    **WEIGHTS,
}
TRIALS: dict[str, list[tuple[str, Keep]]] = {
    "tuning": [
        *((method, keep) for keep in (0.5, 0.25) for method in (*WEIGHTS, "0.2 with clusters")),
        *(("attention_weight=0.2", keep) for keep in ({1: 0.46}, {5: 0.46, 23: 0.1}, {11: 0.17})),
    ],
    "report": [
        *(
            (method, keep)
            for keep in BUDGETS
            for method in ("defaults", "random", "top-k", "SparseVLM")
        ),
        ("defaults", {2: 0.5, 6: 0.35, 15: 0.2}),
    ],
}


class Study:
    """The model, and batches of questions whose images are encoded once."""

    def __init__(self, questions: list[Question], features: Path, device: str) -> None:
        self.questions = questions
        self.processor = AutoProcessor.from_pretrained(
            MODEL, do_image_splitting=False, padding_side="left"
        )
        self.model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.bfloat16).to(
            device
        )
        features.mkdir(parents=True, exist_ok=True)
        encoded = [
            self._encode(each.image, features) for each in tqdm(questions, "encoding", disable=None)
        ]
        self.batches = [
            self._batch(questions[start : start + BATCH], encoded[start : start + BATCH])
            for start in range(0, len(questions), BATCH)
        ]
        # From here on, what the model takes for pixels is already encoded.
        self.model.model.get_image_features = lambda pixel_values, *_, **__: (
            BaseModelOutputWithPooling(pooler_output=pixel_values)
        )

    def _encode(self, image: Image.Image, folder: Path) -> Tensor:
        path = folder / f"{hashlib.sha256(image.tobytes()).hexdigest()}.pt"
        if not path.exists():
            pixels = self.processor.image_processor([[image]], return_tensors="pt").to(
                self.model.device
            )
            encoded = self.model.model.get_image_features(**pixels, return_dict=True).pooler_output[
                0
            ]
            torch.save(encoded.clone(), path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
        return torch.load(path, self.model.device)

    def _batch(self, questions: list[Question], encoded: list[Tensor]) -> dict[str, Tensor]:
        prompts = []
        for question in questions:
            text = {"type": "text", "text": f"{question.text} Answer with one word."}
            chat = [{"role": "user", "content": [{"type": "image"}, text]}]
            prompts.append(self.processor.apply_chat_template(chat, add_generation_prompt=True))
        images = [[question.image] for question in questions]
        inputs = self.processor(
            text=prompts, images=images, do_resize=False, padding=True, return_tensors="pt"
        ).to(self.model.device)
        tokens = {name: inputs[name] for name in ("input_ids", "attention_mask")}
        return tokens | {"pixel_values": torch.stack(encoded)}

    def replies(self) -> list[str]:
        replies = []
        for batch in self.batches:
            ids = self.model.generate(**batch, max_new_tokens=4, do_sample=False)
            new = ids[:, batch["input_ids"].shape[1] :]
            replies += self.processor.batch_decode(new, skip_special_tokens=True)
        return replies

    def right_answers(self) -> Tensor:
        pairs = zip(self.questions, self.replies(), strict=True)
        return torch.tensor([question.is_answered_by(reply) for question, reply in pairs])


def _random_scores(visual: Tensor, visual_mask: Tensor, *_: object) -> Tensor:
    return torch.rand(visual_mask.shape).to(visual.device)


def _average_share(study: Study, schedule: dict[int, float]) -> float:
    layers = range(len(study.model.get_decoder().layers))
    shares = [min([1, *(schedule[step] for step in schedule if step < layer)]) for layer in layers]
    return sum(shares) / len(shares)


def measure(study: Study, trials: list[tuple[str, Keep]]) -> Iterator[list[object]]:
    """A row for the stock model, and one for each trial of a method and a budget."""
    is_kind = [torch.tensor([each.kind == kind for each in study.questions]) for kind in KINDS]
    stock = study.right_answers()

    def figures(right: Tensor) -> list[object]:
        still_right = f"{(right & stock).sum() / stock.sum():.1%}"
        return [int(right.sum()), still_right, *(int(right[each].sum()) for each in is_kind)]

    yield ["stock", "", "100%", *figures(stock)]
    for method, keep in tqdm(trials, "trials", disable=None):
        torch.manual_seed(0)
        scores = _random_scores if method == "random" else forward.token_scores
        with (
            mock.patch.object(forward, "token_scores", scores),
            enable_token_pruning(study.model, keep, **METHODS[method]) as pruning,
        ):
            right = study.right_answers()
        yield [method, keep, f"{_average_share(study, pruning.keep):.0%}", *figures(right)]


def draw(study: Study, path: Path) -> None:
    """One image of each kind after the first step: the defaults above, and plain top-k below."""
    side, rows = 256, ("defaults", "top-k")
    picture = Image.new("RGB", ((side + 8) * len(KINDS) - 8, (side + 8) * len(rows) - 8), "white")
    for row, method in enumerate(rows):
        with enable_token_pruning(study.model, BUDGETS[1], **METHODS[method]) as pruning:
            study.model(**study.batches[0])
        for item, question in enumerate(study.questions[: len(KINDS)]):
            panel = pruning.draw(
                question.image, study.processor, item=item, layer=min(pruning.keep)
            )
            picture.paste(panel.resize((side, side)), ((side + 8) * item, (side + 8) * row))
    picture.quantize(64).save(path, optimize=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", choices=TRIALS)
    parser.add_argument("--images", type=int, help=f"default: {IMAGES}")
    parser.add_argument(
        "--features", type=Path, default=FEATURES, help="where encoded images are kept"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--picture", type=Path, help="draw the kept tokens to this PNG file instead"
    )
    options = parser.parse_args()
    if options.images is not None and options.images < len(KINDS):
        parser.error(f"--images must be at least {len(KINDS)}, got {options.images}")
    questions = make_questions(options.split, options.images or IMAGES[options.split])
    study = Study(
        questions[: len(KINDS)] if options.picture else questions, options.features, options.device
    )
    if options.picture:
        draw(study, options.picture)
        return
    headers = ["method", "keep", "tokens", f"right of {len(questions)}", "of stock's", *KINDS]
    print(tabulate(measure(study, TRIALS[options.split]), headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()

"""Generated images, each with a question whose answer is known by construction."""

from __future__ import annotations

import math
import random
import re
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

SIZE = 512
COLORS = {
    "red": (220, 30, 30),
    "green": (30, 160, 50),
    "blue": (30, 70, 220),
    "yellow": (245, 215, 20),
    "purple": (135, 40, 170),
    "orange": (250, 135, 15),
}
SHAPES = ("circle", "square", "triangle")
NUMBERS = ("one", "two", "three", "four", "five")
SIDES = {
    "on the left": (0, 0),
    "on the right": (0, 1),
    "at the top": (1, 0),
    "at the bottom": (1, 1),
}
_WORDS = """
    apple bridge candle doctor engine forest garden hammer island jacket kitten ladder market
    needle ocean pencil rabbit silver ticket valley window winter castle dragon flower guitar
    harbor lemon monkey planet river summer tiger wallet basket coffee desert mirror pocket
    rocket
"""
WORDS = _WORDS.split()

Point = tuple[float, float]


class Question(NamedTuple):
    kind: str
    image: Image.Image
    text: str
    answer: str

    def is_answered_by(self, reply: str) -> bool:
        """Whether the first word of `reply` that could answer such a question is the right one."""
        words = re.findall(r"[a-z]+|\d+", reply.lower())
        if self.kind == "count":
            words = [str(NUMBERS.index(word) + 1) if word in NUMBERS else word for word in words]
            words = [word for word in words if word.isdigit()]
        else:
            words = [word for word in words if word in (WORDS if self.kind == "text" else COLORS)]
        return words[:1] == [self.answer]


def _canvas(rng: random.Random) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (SIZE, SIZE), (rng.randint(225, 255),) * 3)
    return image, ImageDraw.Draw(image)


def _scatter(rng: random.Random, count: int, radius: float) -> list[Point]:
    """Centres of shapes that do not touch."""
    while True:
        low, high = radius + 10, SIZE - radius - 10
        points = [(rng.uniform(low, high), rng.uniform(low, high)) for _ in range(count)]
        if all(math.dist(a, b) > 3 * radius for i, a in enumerate(points) for b in points[:i]):
            return points


def _draw(draw: ImageDraw.ImageDraw, shape: str, at: Point, radius: float, color: str) -> None:
    x, y = at
    left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
    if shape == "circle":
        draw.ellipse((left, top, right, bottom), COLORS[color])
    elif shape == "square":
        draw.rectangle((left, top, right, bottom), COLORS[color])
    else:
        draw.polygon([(x, top), (right, bottom), (left, bottom)], COLORS[color])


def _color(rng: random.Random) -> Question:
    image, draw = _canvas(rng)
    radius, colors, shapes = rng.uniform(40, 65), rng.sample([*COLORS], 3), rng.sample(SHAPES, 3)
    for shape, at, color in zip(shapes, _scatter(rng, 3, radius), colors, strict=True):
        _draw(draw, shape, at, radius, color)
    return Question("color", image, f"What color is the {shapes[0]}?", colors[0])


def _count(rng: random.Random) -> Question:
    image, draw = _canvas(rng)
    radius, count, shape = rng.uniform(28, 45), rng.randint(1, 5), rng.choice(SHAPES)
    for at in _scatter(rng, count, radius):
        _draw(draw, shape, at, radius, rng.choice([*COLORS]))
    return Question("count", image, f"How many {shape}s are there?", str(count))


def _position(rng: random.Random) -> Question:
    """Two shapes that differ in colour alone, so that only their places tell them apart."""
    image, draw = _canvas(rng)
    radius, colors, shape = rng.uniform(40, 65), rng.sample([*COLORS], 2), rng.choice(SHAPES)
    side = rng.choice([*SIDES])
    axis, asked = SIDES[side]
    across = rng.uniform(100, SIZE - 100)
    for along, color in zip((rng.uniform(75, 170), rng.uniform(342, 437)), colors, strict=True):
        _draw(draw, shape, (across, along) if axis else (along, across), radius, color)
    return Question("position", image, f"What color is the {shape} {side}?", colors[asked])


def _text(rng: random.Random) -> Question:
    image, draw = _canvas(rng)
    word, font = rng.choice(WORDS), ImageFont.load_default(rng.randint(36, 64))
    for at in _scatter(rng, 2, 35):
        _draw(draw, rng.choice(SHAPES), at, 35, rng.choice(["yellow", "orange"]))
    _, _, width, height = font.getbbox(word.upper())
    at = (rng.uniform(10, SIZE - width - 10), rng.uniform(10, SIZE - height - 10))
    draw.text(at, word.upper(), "black", font)
    return Question("text", image, "What word is written in the image?", word)


KINDS = {"color": _color, "count": _count, "position": _position, "text": _text}


def make_questions(split: str, count: int) -> list[Question]:
    """The first `count` questions of the split of that name. The kinds take turns."""
    makers = [*KINDS.values()]
    return [makers[i % len(makers)](random.Random(f"{split} {i}")) for i in range(count)]

"""Where in an image each visual token lies, and a picture of those that were kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

_GAP = 8
_SHADE = (0, 0, 0, 190)


class View(NamedTuple):
    """A grid of tokens, centred on the image. It may cover less than the image, or more.

    Attributes:
        tokens: `(rows, columns)`: each cell's index among the image's tokens.
        size: The grid's width and height in the image's pixels.
    """

    tokens: Tensor
    size: tuple[float, float]


def _grid(rows: int, columns: int, start: int = 0) -> Tensor:
    return start + torch.arange(rows * columns).view(rows, columns)


def _patches_per_side(config: Any) -> int:
    return int(config.vision_config.image_size // config.vision_config.patch_size)


def _llava(image: Image, processor: Any, config: Any) -> tuple[list[View], int]:
    side = _patches_per_side(config)
    size: tuple[float, float] = image.size
    if processor.do_pad:
        size = (max(size), max(size))
    if processor.do_center_crop and (edge := processor.size.get("shortest_edge")):
        cropped = min(size) * processor.crop_size["width"] / edge
        size = (cropped, cropped)
    is_clip = config.vision_config.model_type == "clip_vision_model"
    class_tokens = int(is_clip and config.vision_feature_select_strategy == "full")
    return [View(_grid(side, side, class_tokens), size)], class_tokens + side**2


def _llava_next(image: Image, processor: Any, config: Any) -> tuple[list[View], int]:
    """An overview, then the tiles' rows without their padding, each ended by a newline token."""
    from transformers.models.llava_next import modeling_llava_next as modeling

    side, shape = _patches_per_side(config), (image.height, image.width)
    down, across = modeling.get_anyres_image_grid_shape(
        shape, config.image_grid_pinpoints, config.vision_config.image_size
    )
    _, rows, columns = modeling.unpad_image(torch.empty(0, down * side, across * side), shape).shape
    cell = max(image.height / down, image.width / across) / side
    tiles = View(_grid(rows, columns + 1, side**2)[:, :-1], (columns * cell, rows * cell))
    return [View(_grid(side, side), image.size), tiles], side**2 + rows * (columns + 1)


def _qwen(image: Image, processor: Any, config: Any) -> tuple[list[View], int]:
    patches = processor([image], return_tensors="pt")["image_grid_thw"][0, 1:]
    rows, columns = (patches // config.vision_config.spatial_merge_size).tolist()
    return [View(_grid(rows, columns), image.size)], rows * columns


def _smolvlm(image: Image, processor: Any, config: Any) -> tuple[list[View], int]:
    """The tiles, one after another, and then an overview."""
    split = processor([[image]], return_row_col_info=True)
    down, across = int(split["rows"][0][0]), int(split["cols"][0][0])
    side = _patches_per_side(config) // config.scale_factor
    tiles = torch.arange(down * across * side**2).view(down, across, side, side).transpose(1, 2)
    views = [View(_grid(side, side, tiles.numel()), image.size)]
    if tiles.numel():
        views.append(View(tiles.reshape(down * side, across * side), image.size))
    return views, tiles.numel() + side**2


# By `config.model_type`. Each returns an image's views and its number of tokens.
_LAYOUTS: dict[str, Callable[[Image, Any, Any], tuple[list[View], int]]] = {
    "llava": _llava,
    "llava_next": _llava_next,
    "qwen2_5_vl": _qwen,
    "idefics3": _smolvlm,
    "smolvlm": _smolvlm,
}


def _shade_dropped(image: Image, view: View, kept: Tensor) -> Image:
    """Darkens all but the cells whose token is `kept`."""
    from PIL import Image, ImageDraw

    shade = Image.new("RGBA", image.size, _SHADE)
    draw = ImageDraw.Draw(shade)
    (rows, columns), (width, height) = view.tokens.shape, view.size
    xs = [round(image.width / 2 + width * (i / columns - 0.5)) for i in range(columns + 1)]
    ys = [round(image.height / 2 + height * (i / rows - 0.5)) for i in range(rows + 1)]
    is_kept = kept[view.tokens].tolist()
    for row, column in product(range(rows), range(columns)):
        left, top, right, bottom = xs[column], ys[row], xs[column + 1], ys[row + 1]
        if is_kept[row][column] and left < right and top < bottom:
            draw.rectangle((left, top, right - 1, bottom - 1), (0, 0, 0, 0))
    return Image.alpha_composite(image.convert("RGBA"), shade)


def draw_kept(images: Image | Sequence[Image], kept: Tensor, processor: Any, config: Any) -> Image:
    """Draws each view of each of an item's images, side by side. `kept` spans all their tokens."""
    from PIL import Image

    images = [*images] if isinstance(images, list | tuple) else [images]  # type: ignore[list-item]
    for image in images:
        if not isinstance(image, Image.Image):
            raise TypeError(f"images must be PIL images, got {type(image).__name__}")
    processor = getattr(processor, "image_processor", processor)
    layouts = [_LAYOUTS[config.model_type](image, processor, config) for image in images]
    counts = [count for _, count in layouts]
    if sum(counts) != len(kept):
        raise ValueError(
            f"images must make the item's {len(kept)} visual tokens, got {sum(counts)}; pass all "
            "of its images, and a processor that is set up as it was for the prompt"
        )
    panels = [
        _shade_dropped(image, view, image_kept)
        for image, (views, _), image_kept in zip(images, layouts, kept.split(counts), strict=True)
        for view in views
    ]
    width = sum(panel.width + _GAP for panel in panels) - _GAP
    picture = Image.new("RGB", (width, max(panel.height for panel in panels)), "white")
    left = 0
    for panel in panels:
        picture.paste(panel, (left, 0), panel)
        left += panel.width + _GAP
    return picture

import numpy as np
import pytest
import torch

from tests.integrations.pruning.support import (
    KEEP,
    KINDS,
    MIXED,
    Image,
    image_features,
    image_processor,
    make_inputs,
    make_model,
)

enable_token_pruning = pytest.importorskip(
    "fastkern.integrations.transformers"
).enable_token_pruning
drawing = pytest.importorskip("fastkern.integrations.transformers.pruning.drawing")


@pytest.mark.parametrize("size", [(400, 240), (200, 400)])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in KINDS),
        ("llava", {"do_pad": True}),
        ("llava", {"size": {"shortest_edge": 20}}),
        ("idefics3", {"do_image_splitting": False}),
    ],
)
def test_the_tokens_that_a_spot_changes_are_drawn_on_it(kind, options, size):
    """The model itself says where its tokens lie, so any wrong order or offset shows."""
    model = make_model(kind)
    processor = image_processor(kind, resample=Image.Resampling.BOX, **options)
    blank = Image.new("RGB", size, "white")
    for x, y in [(0.33, 0.68), (0.72, 0.36)]:
        left, top, spotted = int(x * size[0]), int(y * size[1]), blank.copy()
        spotted.paste("black", (left - 8, top - 8, left + 8, top + 8))
        features = [image_features(model, image, processor) for image in (blank, spotted)]
        changed = ~torch.isclose(*features, atol=1e-6).all(1)
        picture = np.array(drawing.draw_kept(blank, changed, processor, model.config))[..., 0]
        starts = range(0, picture.shape[1], size[0] + 8)
        has_tiles = kind in ("llava_next", "idefics3", "smolvlm") and not options
        assert len(starts) == 1 + has_tiles
        for start in starts:
            is_lit = picture[:, start : start + size[0]] == 255
            assert is_lit[top, left]
            assert is_lit.mean() < 0.5


def test_draws_an_item_after_a_layer():
    model, processor = make_model("llava"), image_processor("llava")
    pruning = enable_token_pruning(model, KEEP)
    white = Image.new("L", (32, 32), 255)
    with pytest.raises(ValueError, match="nothing to draw"):
        pruning.draw(white, processor)
    model(**make_inputs(model, MIXED))
    for layer, shown in [(0, 0), (None, 2)]:
        picture = np.array(pruning.draw([white, white], processor, item=1, layer=layer))[..., 0]
        cells = np.stack([picture[4::8, 4:32:8], picture[4::8, 44::8]])
        assert (cells == 255).flatten().tolist() == pruning.kept[shown][1].tolist()

    with pytest.raises(ValueError, match="the item's 32 visual tokens, got 16"):
        pruning.draw(white, processor, item=1)
    with pytest.raises(ValueError, match=r"layer must be one of \[0, 2\], got 1"):
        pruning.draw(white, processor, layer=1)
    with pytest.raises(ValueError, match=r"item must lie in \[0, 3\), got 3"):
        pruning.draw(white, processor, item=3)
    with pytest.raises(TypeError, match="PIL images, got str"):
        pruning.draw("cat.png", processor)

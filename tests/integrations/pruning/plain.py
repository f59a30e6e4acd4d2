"""Pruning written out for one unpadded prompt: no cache, and every attention matrix in full."""

import copy

import torch

from fastkern.pruning import prune_visual_tokens, select_raters
from tests.integrations.pruning.support import IMAGE, VIDEO


def _decoder_inputs(model, inputs):
    """The embeddings and rotary tables that the stock model gives its first layer."""
    seen = []
    hook = (
        model.get_decoder()
        .layers[0]
        .register_forward_pre_hook(
            lambda _, args, kwargs: seen.append((args[0], *kwargs["position_embeddings"])),
            with_kwargs=True,
        )
    )
    model(**inputs)
    hook.remove()
    return seen[0]


def plain_pruning(model, inputs, keep, prompt_length=None, *, attention_weight, **options):
    """Returns the text's logits, and for each step the indices of the visual tokens that stay.

    Tokens past `prompt_length` count as generated: they rate nothing.
    """
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    decoder, ids = model.get_decoder(), inputs["input_ids"][0].tolist()
    hidden, cos, sin = _decoder_inputs(model, inputs)
    visual = [i for i, token in enumerate(ids) if token in (IMAGE, VIDEO)]
    question = list(range(visual[-1] + 1, prompt_length or len(ids))) if visual else []
    if visual:
        raters = select_raters(hidden[:, visual], hidden[:, question])

    alive, kept, seen = list(range(len(ids))), {}, []
    for index, layer in enumerate(decoder.layers):
        layer.self_attn.register_forward_hook(lambda _, args, output: seen.append(output[1]))
        causal = hidden.new_full((len(alive), len(alive)), -torch.inf).triu(1)[None, None]
        rotary = (cos[:, alive], sin[:, alive])
        hidden = layer(hidden, attention_mask=causal, position_embeddings=rotary)
        if index not in keep or not visual:
            continue
        rows = [alive.index(position) for position in question]
        columns = [row for row, position in enumerate(alive) if position in visual]
        attention = seen[-1].mean(1)[:, rows][:, :, columns]
        tokens = hidden[:, columns]
        if keep[index] == "rank":
            count = len(prune_visual_tokens(tokens, attention, raters, **options).tokens)
        else:
            count = round(keep[index] * len(visual))
        mean = sum(token / token.norm() for token in tokens[0])
        distance = 1 - torch.cosine_similarity(tokens[0], mean[None])
        scores = attention[raters].mean(0) ** attention_weight * distance ** (1 - attention_weight)
        if options["recycle_fraction"]:
            tokens, _, best = prune_visual_tokens(
                tokens, scores[None, None], torch.ones_like(raters[:, :1]), keep=count, **options
            )
        else:
            best = scores.topk(count).indices.sort().values
            tokens = tokens[0, best]
        stay = [columns[i] for i in best.tolist()]
        hidden[0, stay] = tokens
        kept[index] = [visual.index(alive[row]) for row in stay]
        left = [row for row in range(len(alive)) if row in stay or row not in columns]
        hidden, alive = hidden[:, left], [alive[row] for row in left]
    text = [row for row, position in enumerate(alive) if position not in visual]
    return model.lm_head(decoder.norm(hidden))[0, text], kept

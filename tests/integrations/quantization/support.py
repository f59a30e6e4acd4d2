import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from fastkern.integrations.transformers import FastkernConfig
from fastkern.integrations.transformers.quantization.layers import quantized_layers

LLM = {
    "vocab_size": 258,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
GPT2 = {"n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
T5 = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
MODELS = {
    "llama": ("LlamaForCausalLM", LLM | {"attention_bias": True}),
    "tied": ("LlamaForCausalLM", LLM | {"tie_word_embeddings": True}),
    "mixtral": ("MixtralForCausalLM", LLM | EXPERTS),
    "qwen3_moe": ("Qwen3MoeForCausalLM", LLM | EXPERTS | {"moe_intermediate_size": 16}),
    "gpt_oss": ("GptOssForCausalLM", LLM | EXPERTS | {"head_dim": 16}),
    "gpt2": ("GPT2LMHeadModel", GPT2 | {"vocab_size": 258}),
    "t5": ("T5ForConditionalGeneration", T5 | {"vocab_size": 258, "decoder_start_token_id": 0}),
}


def build(kind, dtype=torch.bfloat16, **changes):
    name, options = MODELS[kind]
    cls = getattr(hf, name)
    torch.manual_seed(0)
    model = cls(cls.config_class(**options | changes))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.05)
    return model.to(dtype).eval()


def dense_folder(kind, folder, dtype=torch.bfloat16, **changes):
    """Returns the model's class."""
    model = build(kind, dtype, **changes)
    model.save_pretrained(folder)
    return type(model)


def load_quantized(kind, folder, device, dtype=torch.bfloat16, **options):
    config = FastkernConfig(**{"beam": 1} | options)
    cls = dense_folder(kind, folder, dtype)
    return cls.from_pretrained(folder, quantization_config=config, device_map=device)


def inputs(model, device=None):
    ids = torch.arange(3, 11, device=device or model.device)[None]
    return {"input_ids": ids, "labels": ids}


@torch.no_grad()
def logits(model, device=None):
    return model(**inputs(model, device)).logits


def bits(model):
    return {name: layer.bits for name, layer in quantized_layers(model).items()}


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def byte_tokenizer():
    """One token for each byte, after `<s>` and `</s>`."""
    vocabulary = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        chat_template="{% for m in messages %}<s>{{ m.role }}: {{ m.content }}{% endfor %}",
    )

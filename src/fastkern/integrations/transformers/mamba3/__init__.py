"""Mamba-3 language models. Importing this makes their saved folders known to the Auto classes."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from fastkern.integrations.transformers.mamba3.cache import Mamba3ModelCache
from fastkern.integrations.transformers.mamba3.configuration import Mamba3Config
from fastkern.integrations.transformers.mamba3.modeling import Mamba3ForCausalLM, Mamba3Model

__all__ = ["Mamba3Config", "Mamba3ForCausalLM", "Mamba3Model", "Mamba3ModelCache"]

AutoConfig.register(Mamba3Config.model_type, Mamba3Config)
AutoModel.register(Mamba3Config, Mamba3Model)
AutoModelForCausalLM.register(Mamba3Config, Mamba3ForCausalLM)

"""fastkern's side of transformers' interface for quantisers."""

from __future__ import annotations

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantizer

from fastkern.codec.targets import link_siblings
from fastkern.integrations.transformers.quantization import layers
from fastkern.integrations.transformers.quantization.config import METHOD, FastkernConfig
from fastkern.integrations.transformers.quantization.encoding import Quantize


@register_quantizer(METHOD)
class FastkernQuantizer(HfQuantizer):  # type: ignore[misc, unused-ignore]
    quantization_config: FastkernConfig

    def __init__(self, quantization_config: FastkernConfig, **options: Any) -> None:
        super().__init__(copy.deepcopy(quantization_config), **options)
        self._gpu: torch.device | None = None
        self._quantize: Quantize | None = None
        self._wanted: dict[str, Tensor] = {}

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        if isinstance(device_map, str):
            device_map = {"": "cuda" if torch.cuda.is_available() else "cpu"}
        devices = (torch.device(each) for each in (device_map or {}).values() if each != "disk")
        self._gpu = next((device for device in devices if device.type == "cuda"), None)

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype == torch.float32 and self._gpu:
            warnings.warn(
                "quantised layers need 16 bits on a GPU, so the model is loaded in torch.bfloat16 "
                "instead of torch.float32; pass dtype= to choose",
                stacklevel=4,
            )
            return torch.bfloat16
        return dtype

    def preprocess_model(self, model: Any, dtype: Any = None, **options: Any) -> None:
        super().preprocess_model(model, dtype, **options)
        bits = self.quantization_config.bits
        if not self.pre_quantized:
            self._quantize = Quantize(model, self.quantization_config)
        elif isinstance(bits, dict):
            layers.insert_placeholders(model, bits, dtype)
            self._wanted = model.state_dict()
        else:
            raise ValueError(
                "a quantised checkpoint's config must list its layers under bits, got "
                f"{bits}; to quantise a dense one, pass quantization_config= to from_pretrained"
            )

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return bool(self._quantize and self._quantize.bits_of(param_name))

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        bits = self._quantize and self._quantize.bits_of(param_name)
        return bits / 8 if bits and param.ndim > 1 else param.element_size()

    def get_quantize_ops(self) -> Quantize:
        assert self._quantize
        self._quantize.device = self._gpu
        return self._quantize

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self.pre_quantized:
            layers.check_loaded(model, self._wanted)
        if self._quantize and (left := list(self._quantize.bits)):
            warnings.warn(
                f"{len(left)} layers stay dense, such as {left[0]}, because the checkpoint does "
                "not hold their parameters as they are",
                stacklevel=4,
            )
        self._quantize, self._wanted = None, {}
        attach(model)
        link_siblings(model)
        self.record(model)
        return model

    def record(self, model: Any) -> None:
        """Lists in the model's config the layers that are quantised now."""
        found = layers.quantized_layers(model)
        self.quantization_config.bits = {name: layer.bits for name, layer in found.items()}
        model.config.quantization_config = self.quantization_config

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, Any]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}
        self.record(model)
        # A checkpoint's original layout splits and joins dense weights, which packed ones are not.
        model._weight_conversions = []
        state = model.state_dict()
        for name, layer in layers.quantized_layers(model).items():
            # transformers alone would warn, and make up the weight. A wrong shape makes it raise.
            state[layers.dense_key(name, layer)] = torch.zeros(1, dtype=torch.uint8, device="cpu")
        return state, {}

    def _dequantize(self, model: Any, dtype: torch.dtype | str | None = None) -> Any:
        layers.restore_dense_layers(model, model.dtype)
        for module in model.modules():
            if module is not model and isinstance(vars(module).get("hf_quantizer"), type(self)):
                self.remove_quantization_config(module)
        return model if dtype in (None, model.dtype) else nn.Module.to(model, dtype)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def attach(model: nn.Module) -> None:
    """Gives a quantiser to each model of transformers in `model` that has quantised layers."""
    for module in model.modules():
        is_new = isinstance(module, PreTrainedModel) and not getattr(module, "hf_quantizer", None)
        if is_new and layers.quantized_layers(module):
            module.hf_quantizer = FastkernQuantizer(FastkernConfig())
    for layer in layers.quantized_layers(model).values():
        # Otherwise `init_weights` would take it for a new linear layer.
        layer._is_hf_initialized = True

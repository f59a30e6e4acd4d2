"""The settings that `from_pretrained` takes, and that `config.json` keeps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from fastkern.codec.format import BITS_PER_STAGE, ENTRIES, stages_for
from fastkern.codec.search import DEFAULT_BEAM
from fastkern.codec.storage import FORMAT_VERSION
from fastkern.runtime.checks import as_count

METHOD = "fastkern"


@register_quantization_config(METHOD)
class FastkernConfig(QuantizationConfigMixin):  # type: ignore[misc, unused-ignore]
    """Makes `from_pretrained` quantise each layer as it loads, without calibration.

    Tied layers, and those that the model keeps in fp32, stay dense. In a quantised model's config,
    `bits` maps the name of each quantised layer to its bits.

    Args:
        bits: Per weight: 2, 3 or 4. A mapping sets them by names like those of `skip`, where the
            narrowest entry wins and `"*"` covers the rest.
        skip: Modules to leave, with all that they hold. Each is a full name or, if no module has
            that, the end of a name (`down_proj`) or a pattern (`layers.0.*_proj`).
        quantize_head: Whether the output head is quantised too.
        beam: Paths kept per vector, from 1 to 256. Wider is slower and more accurate.
        seed: Chooses the rotation's signs.

    Raises:
        TypeError: An option has another type.
        ValueError: An option is out of range.
    """

    def __init__(
        self,
        bits: int | Mapping[str, int] = 4,
        skip: Iterable[str] = (),
        *,
        quantize_head: bool = False,
        beam: int = DEFAULT_BEAM,
        seed: int = 0,
    ) -> None:
        self.quant_method, self.format_version = METHOD, FORMAT_VERSION
        self.bits: int | dict[str, int]
        if isinstance(bits, Mapping):
            self.bits = {
                name: stages_for(each, f"bits[{name!r}]") * BITS_PER_STAGE
                for name, each in bits.items()
            }
        else:
            self.bits = stages_for(bits) * BITS_PER_STAGE
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        if not all(isinstance(name, str) for name in self.skip):
            raise TypeError(f"skip must hold names, got {self.skip}")
        if not isinstance(quantize_head, bool):
            raise TypeError(f"quantize_head must be True or False, got {quantize_head!r}")
        self.quantize_head = quantize_head
        self.beam = as_count("beam", beam, min=1, max=ENTRIES)
        self.seed = as_count("seed", seed, min=0)

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        """Reads what `to_dict` wrote.

        Args:
            config_dict: The `quantization_config` of a `config.json`.
            return_unused_kwargs: Whether to return a pair, with the `kwargs` that name no setting.
            kwargs: Settings that replace the dict's.

        Returns:
            The config.

        Raises:
            ValueError: The dict is of a newer format, or a setting is out of range.
        """
        options = {name: value for name, value in config_dict.items() if name != "quant_method"}
        if (version := options.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise ValueError(
                f"expected format version {FORMAT_VERSION}, got {version!r}; "
                "the model needs a newer fastkern"
            )
        return super().from_dict(options, return_unused_kwargs, **kwargs)

"""fastkern in Hugging Face's transformers."""

from fastkern.integrations.extras import require

require("transformers")

from fastkern.integrations.transformers.mamba3 import *  # noqa: E402, F403
from fastkern.integrations.transformers.pruning import *  # noqa: E402, F403
from fastkern.integrations.transformers.quantization import *  # noqa: E402, F403

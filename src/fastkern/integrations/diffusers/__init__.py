"""fastkern in Hugging Face's diffusers."""

from fastkern.integrations.extras import require

require("diffusers")

from fastkern.integrations.diffusers.patch import patch_wan_vae, unpatch_wan_vae  # noqa: E402

__all__ = ["patch_wan_vae", "unpatch_wan_vae"]

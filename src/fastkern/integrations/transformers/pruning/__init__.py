"""Token pruning in vision-language models."""

"""Quantises a model's weights so that its outputs on sample inputs change least."""

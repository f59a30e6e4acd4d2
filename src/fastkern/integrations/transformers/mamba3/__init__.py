"""Mamba-3 language models."""

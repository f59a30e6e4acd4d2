"""Trains the default codebooks and writes them into the package. Takes two minutes on one core."""

from pathlib import Path

from safetensors.torch import save_file

from fastkern.codec import train_codebooks

TARGET = Path(__file__).parents[1] / "src" / "fastkern" / "codec" / "codebooks.safetensors"

if __name__ == "__main__":
    save_file({str(bits): train_codebooks(bits) for bits in (2, 3, 4)}, TARGET)

"""Each Mamba-3 op's check: it refuses bad input and describes the output."""

"""The mixer on AWS Neuron. Only `kernel.py` imports the SDK."""

# This workflow has never run.
name: Neuron simulator (never yet run)

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  simulator:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      # PyPI has only placeholders of these two, which the bounds keep out.
      TORCH: torch==2.13.0 'nki>=0.6' 'neuronx-cc==2.*'
      PIP_EXTRA_INDEX_URL: https://pip.repos.neuron.amazonaws.com https://download.pytorch.org/whl/cpu
      # The chip to simulate. With this set, a missing simulator fails the tests instead of skipping.
      NEURON_PLATFORM_TARGET_OVERRIDE: trn2
      PYTEST_ARGS: tests/mamba3/test_neuron.py -k simulator
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: make test

name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # The oldest that we claim, the default, and the newest.
        torch:
          - torch==2.11.0 triton==3.6.0
          - torch==2.13.0 triton==3.7.1
          - torch==2.14.1 triton==3.8.0
    env:
      TORCH: ${{ matrix.torch }}
      # The CPU build of torch is a fraction of the size of the default one.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: .ci/run

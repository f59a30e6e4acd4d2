# Only main's own code reaches the self-hosted runners, and they never hold a token that writes.
name: History

on:
  push:
    branches: [main]
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: history

jobs:
  gpu:
    if: github.ref == 'refs/heads/main'
    runs-on: [self-hosted, gpu]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      # It stops before the job does, so that the finished commits are still kept.
      - run: make history
        timeout-minutes: 180
      - run: make peers
        if: github.event_name != 'push'
        timeout-minutes: 45
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: history-gpu
          path: .asv/history
          include-hidden-files: true
          if-no-files-found: ignore

  neuron:
    if: github.ref == 'refs/heads/main' && vars.NEURON_RUNNER == 'true'
    runs-on: [self-hosted, neuron]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - run: make test-neuron history
        timeout-minutes: 220
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: history-neuron
          path: .asv/history
          include-hidden-files: true
          if-no-files-found: ignore

  publish:
    needs: [gpu, neuron]
    if: always() && github.ref == 'refs/heads/main'
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: write
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          pattern: history-*
          merge-multiple: true
          path: .asv/history
      - run: make publish

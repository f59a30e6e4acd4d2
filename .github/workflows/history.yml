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
  # The portable path, the spills and the simulated kernels, so that any fork gets a history.
  cpu:
    if: github.ref == 'refs/heads/main'
    runs-on: ubuntu-latest
    timeout-minutes: 150
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: make history
        timeout-minutes: 120
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: history-cpu
          path: .asv/history
          include-hidden-files: true
          if-no-files-found: ignore

  # Without its runner, a job would wait a day for one.
  gpu:
    if: github.ref == 'refs/heads/main' && vars.GPU_RUNNER == 'true'
    runs-on: [self-hosted, gpu]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
          persist-credentials: false
      # It stops before the job does, so that the finished commits are still kept.
      - run: make history
        timeout-minutes: 180
      - run: make peers
        if: github.event_name != 'push'
        timeout-minutes: 45
      - uses: actions/upload-artifact@v7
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
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
          persist-credentials: false
      - run: make test-neuron history
        timeout-minutes: 220
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: history-neuron
          path: .asv/history
          include-hidden-files: true
          if-no-files-found: ignore

  publish:
    needs: [cpu, gpu, neuron]
    if: always() && github.ref == 'refs/heads/main'
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: write
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v8
        with:
          pattern: history-*
          merge-multiple: true
          path: .asv/history
      - run: make publish PUBLISH_ARGS="--keep"
      - uses: actions/upload-pages-artifact@v5
        with:
          path: .asv/html
      - uses: actions/upload-artifact@v7
        with:
          name: regressions
          path: .asv/html/open-regressions.json
          include-hidden-files: true

  # A push by GITHUB_TOKEN, as that to gh-pages, starts no Pages build.
  deploy:
    needs: publish
    if: ${{ !cancelled() && github.ref == 'refs/heads/main' && needs.publish.result == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    outputs:
      site: ${{ steps.deployment.outputs.page_url }}
    steps:
      - uses: actions/deploy-pages@v5
        id: deployment

  issue:
    needs: [publish, deploy]
    if: ${{ !cancelled() && github.ref == 'refs/heads/main' && needs.publish.result == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      contents: read
      issues: write
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          name: regressions
          path: ${{ runner.temp }}
      - run: python3 -m history.github issue "$RUNNER_TEMP/open-regressions.json"
        env:
          GITHUB_TOKEN: ${{ github.token }}
          SITE: ${{ needs.deploy.outputs.site }}

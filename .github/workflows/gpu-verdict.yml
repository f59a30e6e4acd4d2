# Only someone with write access can start this. They name a commit, not a branch, so nothing that
# is pushed after their review can reach the runner.
name: GPU verdict

on:
  workflow_dispatch:
    inputs:
      commit:
        description: The full hash of a pull request's newest commit, which you have reviewed
        required: true

permissions:
  contents: read

env:
  COMMIT: ${{ inputs.commit }}

jobs:
  reviewed:
    if: github.ref == 'refs/heads/main' && vars.GPU_RUNNER == 'true'
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      contents: read
      pull-requests: read
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: python3 -m history.github reviewed
        env:
          GITHUB_TOKEN: ${{ github.token }}

  gpu:
    needs: reviewed
    if: github.ref == 'refs/heads/main' && vars.GPU_RUNNER == 'true'
    runs-on: [self-hosted, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          ref: ${{ inputs.commit }}
          fetch-depth: 0
          persist-credentials: false
      - run: make --silent check CHECK_ARGS="--base origin/main" | tee verdict.md >> "$GITHUB_STEP_SUMMARY"
        shell: bash # With pipefail.
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: verdict
          path: verdict.md
          overwrite: true

  comment:
    needs: [reviewed, gpu]
    if: ${{ !cancelled() && github.ref == 'refs/heads/main' && needs.reviewed.result == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 5
    concurrency: comment-${{ inputs.commit }}
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        continue-on-error: true
        with:
          name: verdict
          path: ${{ runner.temp }}/verdict
      - run: python3 -m history.github comment gpu "$RUNNER_TEMP/verdict/verdict.md"
        env:
          GITHUB_TOKEN: ${{ github.token }}
          RUN: ${{ github.run_id }}

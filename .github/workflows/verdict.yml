# A pull request may come from a fork, so this has a hosted runner and a token that only reads.
# comment.yml posts the result.
name: Verdict

on: pull_request

permissions:
  contents: read

concurrency:
  group: verdict-${{ github.ref }}
  cancel-in-progress: true

jobs:
  verdict:
    runs-on: ubuntu-latest
    timeout-minutes: 45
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
      # HEAD is the pull request merged into its base, which is the first parent.
      - run: make --silent check CHECK_ARGS="--base HEAD~1" | tee verdict.md >> "$GITHUB_STEP_SUMMARY"
        shell: bash # With pipefail.
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: verdict
          path: verdict.md
          overwrite: true

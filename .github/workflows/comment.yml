# Posts a pull request's verdict. This runs main's code, and reads the verdict only as text.
name: Comment

on:
  workflow_run:
    workflows: [Verdict]
    types: [completed]

permissions:
  contents: read

jobs:
  comment:
    if: >-
      github.ref == 'refs/heads/main' && github.event.workflow_run.event == 'pull_request'
      && contains(fromJSON('["success", "failure"]'), github.event.workflow_run.conclusion)
    runs-on: ubuntu-latest
    timeout-minutes: 5
    concurrency: comment-${{ github.event.workflow_run.head_sha }}
    permissions:
      actions: read
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      # Outside the checkout, so that no file of the artifact can replace our code.
      - uses: actions/download-artifact@v8
        continue-on-error: true
        with:
          name: verdict
          path: ${{ runner.temp }}/verdict
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}
      - run: python3 -m history.github comment cpu "$RUNNER_TEMP/verdict/verdict.md"
        env:
          GITHUB_TOKEN: ${{ github.token }}
          COMMIT: ${{ github.event.workflow_run.head_sha }}
          RUN: ${{ github.event.workflow_run.id }}

name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11", ""] # The oldest that pmpp supports, and the newest.
    name: torch ${{ matrix.torch || 'newest' }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run
        env:
          TORCH: ${{ matrix.torch }}
          PIP_NO_CACHE_DIR: "1" # torch's CUDA wheels would fill the runner's disk twice.

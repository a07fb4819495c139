name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
    container:
      # .ci/run installs Debian's browsers. Ubuntu has them only as snaps.
      image: python:${{ matrix.python }}-bookworm
      options: --shm-size=2g # Chromium crashes with Docker's default of 64 MB
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2 # .ci/run installs Firefox's driver with it
        with:
          init-shell: none
      - run: .ci/run

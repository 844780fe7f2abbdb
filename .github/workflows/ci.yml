name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run
        env:
          # PyPI's PyTorch is built for CUDA, and would pin the cuDNN that the tests get.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/wheels ${{ matrix.python }}
      - run: .ci/try-install dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: cydnn-python-${{ matrix.python }}
          path: dist/
          if-no-files-found: error

name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, test-slow, test-installs, test-frameworks]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make ${{ matrix.target }} CONDA=conda

  # It needs a runner of your own, so it starts only by hand, and never for a pull request.
  gpu:
    if: github.event_name == 'workflow_dispatch'
    runs-on: [self-hosted, gpu]
    steps:
      - uses: actions/checkout@v4
      - run: nvidia-smi
      - run: make install
      - run: .venv/bin/python -m pip install --editable ".[tensorrt]"
      - run: make gpu-check
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-check
          path: gpu-check.json

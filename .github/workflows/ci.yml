name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11" }
          - { os: ubuntu-latest, python: "3.13" }
          - { os: ubuntu-24.04-arm, python: "3.12" }
          - { os: macos-latest, python: "3.12" }
          - { os: windows-latest, python: "3.12" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: runner.os == 'Linux'
        run: bash .ci/run && make run ARGS=experiment=smoke
      # The other tests need Triton, or signals and file names that only Linux has.
      - if: runner.os != 'Linux'
        shell: bash
        run: |
          python -m pip install --editable '.[dev]'
          python -m pytest tests/capsnets/{routing,layers,models} tests/capsnets/test_{api,own_modules,platforms}.py tests/experiments/config
          python run.py experiment=smoke

name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python bootstrap.py test

  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: sudo apt-get update && sudo apt-get install -y makeself nsis xorriso
      - run: python bootstrap.py --version
      - run: .venv/bin/python packaging/build.py all
      - uses: actions/upload-artifact@v4
        with:
          name: installers
          path: dist
          compression-level: 0

  # Each installer: install, install again as an upgrade does, train the sample, export it, uninstall.
  smoke:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        include:
          - { kind: linux, os: ubuntu-24.04 }
          - { kind: offline, os: ubuntu-22.04 }
          - { kind: deb, os: ubuntu-24.04 }
          - { kind: windows, os: windows-2025 }
          - { kind: macos, os: macos-15 }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: installers
          path: dist
      - run: bash packaging/smoke.sh ${{ matrix.kind }}

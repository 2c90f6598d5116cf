name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  all:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    container:
      image: python:3.11-bookworm  # the emulated Rockchip board is made from Debian 12's packages
      options: --init --shm-size 4g  # the tests kill processes, and Ray and Chromium need shared memory
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # the tests clone this checkout
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: git config --global --add safe.directory '*'  # the container's user does not own the checkout
      - run: .ci/run  # accepts Rockchip's licence: see .ci/rknn-tools

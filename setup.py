"""Beam's `--setup_file` stages workers with this file. The metadata is in pyproject.toml."""

from setuptools import setup

setup()

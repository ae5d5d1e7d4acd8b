"""Tests with transformers and Lightning, run by `tox -e libraries`. Models are built from a config."""

"""Runs a chat `template` in a `sandbox`. Nothing else in the package imports Jinja."""

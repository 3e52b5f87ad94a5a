"""Generating video."""

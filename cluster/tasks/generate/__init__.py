"""Generating text, from text, pictures and video."""

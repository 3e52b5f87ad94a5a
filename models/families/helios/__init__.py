"""Helios: long video, denoised a chunk at a time."""

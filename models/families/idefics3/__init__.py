"""Idefics3 and SmolVLM: a vision tower that takes square tiles, before a Llama."""

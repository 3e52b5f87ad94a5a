"""Idefics3 and SmolVLM: a tower that takes square tiles, before a Llama."""

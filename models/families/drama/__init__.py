"""Fish Drama 3: a Qwen3.5 backbone, a tower that predicts codes, and a codec."""

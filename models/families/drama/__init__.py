"""Fish Drama 3: a Qwen3.5 backbone, a code predictor, and a codec."""

"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: a native-resolution vision tower before a Qwen decoder with M-RoPE."""

"""Spark-TTS: a Qwen2 decoder that writes BiCodec's tokens, and BiCodec in both directions."""

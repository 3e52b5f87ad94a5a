"""The drafters of speculative decoding: a model's MTP layer, an EAGLE-3 head, or a whole draft model."""

"""GLM-4.6V-Flash: a native-resolution vision tower before a decoder with M-RoPE."""

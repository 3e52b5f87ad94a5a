"""GLM-4.5V, 4.6V and 4.6V-Flash: a native-resolution vision tower before a decoder with M-RoPE."""

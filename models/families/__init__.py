"""One file per family: its mathematics and its checkpoint names."""

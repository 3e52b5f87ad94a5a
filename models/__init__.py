"""Model families, the layers they share, and checkpoint reading."""

"""The Transformers backend: architectures with no native family, run through transformers' own classes."""

"""Moving the KV cache from a prefill engine's ranks to a decode engine's. Whatever does not arrive is recomputed."""

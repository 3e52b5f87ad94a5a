"""A text model in the ingress: from a request to tokens, and from tokens to an answer."""

"""The supervisor actor, which places, watches and replaces a deployment's ranks."""

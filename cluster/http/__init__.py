"""The HTTP application: middleware, routes and the console."""

"""Files of requests in OpenAI's batch format, from the command line or over HTTP."""

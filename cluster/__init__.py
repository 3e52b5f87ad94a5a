"""What users touch: the command line, the Python API, the Serve ingress and its pipelines."""

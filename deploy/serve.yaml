# For a Ray cluster that you run yourself: serve deploy deploy/serve.yaml
proxy_location: HeadOnly
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: polystage
    route_prefix: /
    import_path: polystage:application
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      max_model_len: 2048

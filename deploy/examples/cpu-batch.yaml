# A batch, whose requests are on a claim that you have filled.
models:
- model: HuggingFaceTB/SmolLM2-135M-Instruct
workers:
  cpu: {vendor: cpu, replicas: 1, cpu: 4, memoryGiB: 8}
batch:
  input: /state/requests.jsonl
  output: /state/results.jsonl
volumes:
  state: {claim: requests}

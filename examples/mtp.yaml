model: HuggingFaceTB/SmolLM2-135M-Instruct
speculative_config:
  method: mtp
  model: heads/mtp  # beside this file
  num_speculative_tokens: 4

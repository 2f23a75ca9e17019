model: HuggingFaceTB/SmolLM2-135M-Instruct
speculative_config:
  method: eagle3
  model: heads/eagle3  # beside this file
  num_speculative_tokens: 4

model: HuggingFaceTB/SmolLM2-360M-Instruct
speculative_config:
  method: draft_target
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  num_speculative_tokens: 4

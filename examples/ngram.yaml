model: HuggingFaceTB/SmolLM2-135M-Instruct
speculative_config:
  method: ngram
  num_speculative_tokens: 4

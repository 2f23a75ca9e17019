# As fastest.yaml, for the CPU: every row costs time there, so drafts are chains and not trees.
model: HuggingFaceTB/SmolLM2-135M-Instruct
speculative_config:
  - method: ngram
    num_speculative_tokens: 15
    prompt_lookup_min: 3
    prompt_lookup_max: 8
    is_use_oldest: false
  - method: eagle3
    model: heads/eagle3  # beside this file
    num_speculative_tokens: 8
    prompt_vocab_size: 192
    min_confidence: 0.3  # a chain ends where the head is unsure, so few are this long

# As cascade.yaml, and the head also drafts the ids of each prompt that its own vocabulary lacks.
model: HuggingFaceTB/SmolLM2-135M-Instruct
speculative_config:
  - method: ngram
    num_speculative_tokens: 15
    max_total_draft_tokens: 31
    prompt_lookup_min: 3
    prompt_lookup_max: 8
    is_use_oldest: false
  - method: eagle3
    model: heads/eagle3  # beside this file
    num_speculative_tokens: 5
    prompt_vocab_size: 192
    min_confidence: 0.3  # on the CPU, a chain ends where the head is unsure

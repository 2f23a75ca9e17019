# An n-gram match of three tokens or more is copied; wherever there is none, the EAGLE-3 head drafts.
model: HuggingFaceTB/SmolLM2-135M-Instruct
speculative_config:
  - method: ngram
    num_speculative_tokens: 15
    prompt_lookup_min: 3
    prompt_lookup_max: 8
    is_use_oldest: false
  - method: eagle3
    model: heads/eagle3  # beside this file
    num_speculative_tokens: 4

model: HuggingFaceTB/SmolLM2-135M-Instruct
speculative_config:
  method: dspark
  model: heads/dspark  # beside this file
  num_speculative_tokens: 5  # the tree's depth, which is all that this head's block gives
  max_total_draft_tokens: 31  # its nodes; leave this out for a chain

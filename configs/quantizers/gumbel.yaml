# A discrete VAE. Set cooling_steps to most of the run.
tokenizer:
  model:
    quantizer: {kind: gumbel, codebook_size: 1024, cooling_steps: 1000}

# VQ-VAE-2.
tokenizer:
  model:
    quantizer: {kind: hierarchical, width: 96, base: {kind: vq, codebook_size: 1024}}

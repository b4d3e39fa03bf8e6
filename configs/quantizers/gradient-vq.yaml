# VQ whose codes are trained by the codebook loss.
tokenizer:
  model:
    quantizer: {kind: gradient_vq, commitment: 0.25}

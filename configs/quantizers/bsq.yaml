# Binary spherical quantization.
tokenizer:
  model:
    quantizer: {kind: bsq, bits: 12}

# Finite scalar quantization in place of VQ: 1,000 ids and no codebook.
tokenizer:
  model:
    quantizer: {kind: fsq, levels: [8, 5, 5, 5]}

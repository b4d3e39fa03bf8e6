# Lookup-free quantization: 12 signs make an id.
tokenizer:
  model:
    quantizer: {kind: lfq, bits: 12}

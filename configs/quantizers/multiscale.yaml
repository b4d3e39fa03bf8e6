# A pyramid alone, with closely spaced scales as in VAR.
tokenizer:
  model:
    quantizer: {kind: multiscale, ratio: 1.4, base: {kind: vq}}
    layouts: [pyramid]

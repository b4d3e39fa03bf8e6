# VQ with the rotation trick in place of straight-through gradients.
tokenizer:
  model:
    quantizer: {kind: vq, rotation: true}

# One checkpoint for codes and for continuous latents.
tokenizer:
  model:
    quantizer: {kind: vq, latent_size: 16}
    layouts: [flat, pyramid, continuous]

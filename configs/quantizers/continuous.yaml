# A plain autoencoder, with no codes.
tokenizer:
  model:
    quantizer: {kind: continuous, latent_size: 16}

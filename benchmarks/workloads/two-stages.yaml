extends: small.yaml
model: {tie_embeddings: false}  # which the plain script could not keep
parallel: {pipeline: 2}

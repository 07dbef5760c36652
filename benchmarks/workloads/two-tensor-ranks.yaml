extends: small.yaml
parallel: {tensor: 2}

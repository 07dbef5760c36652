# For ../compose.yaml. These host names are those within its network.

scaling: {num_workers: 2, use_gpu: false}
storage: s3://raytrain/runs
tracking: {mlflow: {tracking_uri: "http://mlflow:5000"}}

# A node of GPUs, with the runs in a bucket. Change the values, or override them:
#
#   raytrain submit experiment.yaml cluster/overlays/gpu.yaml storage=s3://my-bucket/runs --address http://127.0.0.1:8265

scaling: {num_workers: 8, use_gpu: true, resources_per_worker: {CPU: 4}, wait_for_room: 20m}
storage: ${env:RAYTRAIN_STORAGE,s3://raytrain/runs}

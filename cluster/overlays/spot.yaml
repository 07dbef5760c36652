# GPUs that come and go. The run takes what there is, and saves when a node is given notice.

extends: gpu.yaml
scaling: {num_workers: [8, 32], max_failures: 50, wait_for_room: 2h}

# For the cluster that ../local.py starts. Its nodes see this machine's folders, so the runs stay where they are.

scaling: {num_workers: 2, use_gpu: false}

# Masters, optimizer state and the update move to host memory.
trainer:
  strategy:
    class_path: lightning_shard.GroupShardedStrategy
    init_args:
      stage: 3
      dtype: bf16
      offload: true

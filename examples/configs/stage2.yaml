# Gradients, masters and optimizer state are sharded; each rank holds the bf16 weights whole.
trainer:
  strategy:
    class_path: lightning_shard.GroupShardedStrategy
    init_args:
      stage: 2
      dtype: bf16

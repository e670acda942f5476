# For GPUs without bf16. A step that overflows is skipped and halves the loss scale, so a short run starts it low.
trainer:
  strategy:
    class_path: lightning_shard.GroupShardedStrategy
    init_args:
      stage: 2
  plugins:
    - class_path: lightning_shard.GroupShardedPrecision
      init_args:
        dtype: fp16
        init_scale: 1024

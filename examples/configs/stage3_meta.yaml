# For a model that fits on no single device: no rank holds it whole, not even to load or save it.
model:
  meta_init: true
trainer:
  strategy:
    class_path: lightning_shard.GroupShardedStrategy
    init_args:
      stage: 3
      dtype: bf16
      checkpoint_format: sharded

"""Checkpoints on disk: the full file, the sharded folder, and safetensors in and out. Nothing here needs Lightning."""

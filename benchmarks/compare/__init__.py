"""Step time and memory beside DDP, FSDP2 and DeepSpeed. The method is in benchmarks/README.md."""

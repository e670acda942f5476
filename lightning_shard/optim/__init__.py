"""Optimizers that know how to run on a shard."""

"""The sharding engine: one code path for every stage, with or without a Trainer."""

"""Group-sharded training for PyTorch Lightning."""

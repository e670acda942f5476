"""Scripts that were copied from the examples of 0.2.0 import this function from here."""

from lightning_shard.hub.export import export_safetensors

__all__ = ["export_safetensors"]

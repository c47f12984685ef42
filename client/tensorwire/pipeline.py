"""The pipelines of the two clients, under their public names."""

from tensorwire.methods.async_pipeline import AsyncPipeline
from tensorwire.methods.sync_pipeline import SyncPipeline as Pipeline

__all__ = ["AsyncPipeline", "Pipeline"]

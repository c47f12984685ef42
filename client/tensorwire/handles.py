"""The pipelines and collections of the two clients, under their public names."""

from tensorwire.methods.async_collections import AsyncCollection
from tensorwire.methods.async_pipeline import AsyncPipeline
from tensorwire.methods.sync_collections import SyncCollection as Collection
from tensorwire.methods.sync_pipeline import SyncPipeline as Pipeline

__all__ = ["AsyncCollection", "AsyncPipeline", "Collection", "Pipeline"]

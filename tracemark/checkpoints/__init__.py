"""Training checkpoints as lazy mappings, and modules that wait for their weights."""

from tracemark.support.dependencies import naming_missing_packages

with naming_missing_packages():
    from tracemark.checkpoints.checkpoint import Checkpoint, Shard, TensorInfo
    from tracemark.checkpoints.opening import open_checkpoint
    from tracemark.checkpoints.weightless_modules import weightless

__all__ = ["Checkpoint", "Shard", "TensorInfo", "open_checkpoint", "weightless"]

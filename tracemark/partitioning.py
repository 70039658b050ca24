"""The strategies that `Program.partition` takes, and the report that `Program.partition_report` returns."""

from tracemark.support.dependencies import naming_missing_packages

with naming_missing_packages():
    from tracemark.passes.partitioning.by_capability import ByCapability, OpSummary
    from tracemark.passes.partitioning.by_cut import ByCut
    from tracemark.passes.partitioning.by_sharing import BySharing
    from tracemark.passes.partitioning.by_size import BySize
    from tracemark.passes.partitioning.report import PartitionReport, PartSummary

__all__ = ["ByCapability", "ByCut", "BySharing", "BySize", "OpSummary", "PartSummary", "PartitionReport"]

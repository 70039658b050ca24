"""The options that commands share: single ones in `common`, and a dataclass of related ones in each other module."""

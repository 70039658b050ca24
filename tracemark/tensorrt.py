"""The options of `Program.save_tensorrt`."""

from tracemark.backends.tensorrt.settings import Profiles, Settings

__all__ = ["Profiles", "Settings"]

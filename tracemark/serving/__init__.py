"""Serves a saved model over HTTP, as an ASGI app. It needs the extra `serve`, and neither torch nor onnx."""

from tracemark.support.dependencies import naming_missing_extra

with naming_missing_extra("serve"):
    from tracemark.serving.app import create_app

__all__ = ["create_app"]

"""Names ONNX Runtime's execution providers, which are its back ends for the CPU, for CUDA and for other devices."""

from collections.abc import Iterable

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"


def short_name(provider: str) -> str:
    """Return a provider's name without its suffix and in lower case, such as "cuda"."""
    return provider.lower().removesuffix("executionprovider")


def provider_named(name: object, known: Iterable[str]) -> str | None:
    """Return the known provider that a user means, by ONNX Runtime's name for it or by its short name."""
    return next((one for one in known if isinstance(name, str) and short_name(name) == short_name(one)), None)

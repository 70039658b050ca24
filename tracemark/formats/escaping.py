"""Text from a model or an artifact must not drive a terminal, nor start a line of its own."""


def escaped(text: str) -> str:
    """With each control character spelled as in a Python string."""
    return text if text.isprintable() else "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)

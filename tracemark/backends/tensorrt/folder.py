"""Writes an engine into a folder that has a manifest."""

from tracemark.backends.tensorrt.builder import Engine
from tracemark.formats.bundle.folder_writer import FolderWriter
from tracemark.formats.bundle.manifest import ENGINE, SYMBOLS, ListedPart
from tracemark.formats.debug_table import encode_debug_table
from tracemark.signatures.signature import Signature


def write_engine(writer: FolderWriter, stem: str, signature: Signature, engine: Engine, symbols: bool) -> ListedPart:
    files = {ENGINE: writer.write(f"{stem}.{ENGINE}", ENGINE, engine.plan)}
    if symbols:
        files[SYMBOLS] = writer.write(f"{stem}.{SYMBOLS}", SYMBOLS, encode_debug_table(engine.symbols))
    return ListedPart(signature.name, files, signature, engine.config)

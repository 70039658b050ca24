"""For tests that plant a fault and expect it to be found at its line."""

import linecache

from tracemark import Converter


def saved(path, module, *args, lowerings=(), dynamic_shapes=None, **options):
    """The converter, after it has written an asset or ONNX file with these (op, function) lowerings."""
    converter = Converter().add_pytorch_module(module.eval(), args, dynamic_shapes=dynamic_shapes, **options)
    for op, function in lowerings:
        converter.register_lowering(op, function)
    program = converter.convert(check=False)
    (program.save_onnx if path.suffix == ".onnx" else program.save_asset)(path)
    return converter


def line_at(origin, file):
    """The text of the line of `file` that an origin points at."""
    location = origin.source_location
    assert file.endswith(location.file_name), location
    return linecache.getline(file, location.line).strip()

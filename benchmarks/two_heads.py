"""Two heads on one text encoder, shared in one asset, beside two separate exports: ours and torch.onnx.export's.

The heads classify a sentence and tag its tokens. Each has its own copy of the encoder, so the sharing is found from the
weights' contents. The time is that of getting both heads' results, in float32 on two threads. Separate exports are
timed apart and added up, so that the idle threads of one do not slow the other.

A second table times the classifier alone on one short text, where a weight that is not repacked costs most: in an asset
of its own, beside the tagger with the same weights, and with the encoder as a part that both share.
"""

import copy
import time
from dataclasses import replace
from functools import partial

import torch

from benchmarks.harness import THREADS, convert, print_header, save_with_peer, workloads
from benchmarks.racing import assert_close, onnx_runner, race
from tracemark import Converter
from tracemark.partitioning import BySharing
from tracemark.runtime import Model


class Head(torch.nn.Module):
    def __init__(self, encoder, classes, pooled):
        super().__init__()
        self.encoder, self.pooled = copy.deepcopy(encoder), pooled
        self.score = torch.nn.Linear(encoder.model.config.hidden_size, classes)

    def forward(self, input_ids, attention_mask):
        hidden = self.encoder(input_ids, attention_mask)
        return self.score(hidden[:, 0] if self.pooled else hidden)


def converted(programs, precision=None):
    converter = Converter()
    for name, program in programs.items():
        converter.add_exported_program(program, entrypoint_name=name)
    return converter.convert(precision=precision)


def shared(programs, arrays, folder):
    converted(programs).partition(BySharing()).save_asset(folder / "heads.tmk")
    group = Model.open(folder / "heads.tmk", threads=THREADS).together(*programs)
    return [lambda: [outputs["output"] for outputs in group.run(*arrays).values()]]


def separate(programs, arrays, folder):
    for name, program in programs.items():
        convert(program).save_asset(folder / f"{name}.tmk")
    models = [Model.open(folder / f"{name}.tmk", threads=THREADS) for name in programs]
    return [lambda model=model: model.run(*arrays).values() for model in models]


def separate_by_peer(programs, arrays, folder):
    for name, program in programs.items():
        save_with_peer(program, folder / f"{name}.onnx")
    return [onnx_runner(folder / f"{name}.onnx", arrays) for name in programs]


WAYS = {"one shared encoder": shared, "two exports": separate, "two exports by the peer": separate_by_peer}


PRECISIONS = ("fp32", "int8", "int8-dynamic")
SHORT_TEXT = 16


def beside_another(name, programs, arrays, folder):
    """Yields the rows of the second table. The tagger comes first, so it gets the copy that is made while loading."""
    for precision in PRECISIONS:
        both = converted({task: programs[task] for task in ("tag", "classify")}, precision)
        alone = converted({"classify": programs["classify"]}, precision)
        ways = {"alone": alone, "beside the tagger": both, "with a shared part": both.partition(BySharing())}
        runners, starts = {}, {}
        for way, program in ways.items():
            program.save_asset(path := folder / f"{precision} {way}.tmk")
            start = time.perf_counter()
            runners[way] = partial(Model.open(path, threads=THREADS)["classify"].run, *arrays)
            runners[way]()
            starts[way] = time.perf_counter() - start
        times = race(runners)
        for way, seconds in times.items():
            figures = f"{starts[way] * 1000:.0f} | {seconds * 1000:.1f} | {seconds / times['alone']:.2f}"
            yield f"| {name} | {precision} | {way} | {figures} |"


def main():
    rows = []
    print_header("Model", "Saved as", "MB", "Both heads, ms")
    for name, workload, folder in workloads(__doc__, default=("minilm",)):
        heads = {"classify": Head(workload.module, 4, pooled=True), "tag": Head(workload.module, 9, pooled=False)}
        programs = {task: replace(workload, module=head).export() for task, head in heads.items()}
        inputs = workload.inputs(*workload.timed)
        with torch.no_grad():
            want = [head(*inputs).numpy() for head in heads.values()]
        runners, sizes = {}, {}
        for way, prepare in WAYS.items():
            (folder / way).mkdir()
            runs = prepare(programs, [tensor.numpy() for tensor in inputs], folder / way)
            runners |= {(way, index): run for index, run in enumerate(runs)}
            sizes[way] = sum(file.stat().st_size for file in (folder / way).iterdir())
            assert_close([output for run in runs for output in run()], want)
        times = race(runners)
        for way in WAYS:
            taken = sum(seconds for (timed, _), seconds in times.items() if timed == way)
            print(f"| {name} | {way} | {sizes[way] / 1e6:.1f} | {taken * 1000:.0f} |", flush=True)
        rows += beside_another(name, programs, [tensor[:1, :SHORT_TEXT].numpy() for tensor in inputs], folder)
    print()
    print_header("Model", "Precision", "The classifier", "Load and first call, ms", "Later calls, ms", "Ratio")
    print("\n".join(rows))


if __name__ == "__main__":
    main()

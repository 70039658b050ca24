"""Seconds for diff and report, and milliseconds until the page has drawn, with a model repeated to 20,000 ops."""

import math
import shutil
from dataclasses import replace
from statistics import median

from playwright.sync_api import sync_playwright

import tracemark
from benchmarks.harness import convert, print_header, seconds, workloads
from tracemark.backends.build import read_build
from tracemark.backends.writers.asset import write_asset
from tracemark.debugging import diff, report
from tracemark.debugging.reading import read_artifact

OPS = 20_000
REPEATS = 9
SEARCH = "search.value = '{}'; search.dispatchEvent(new Event('input'))"
KEY = "document.body.dispatchEvent(new KeyboardEvent('keydown', {{key: '{}', bubbles: true}}))"
TIMED = """async () => {{
    const start = performance.now();
    {};
    await new Promise(requestAnimationFrame);
    document.body.offsetHeight;
    return performance.now() - start;
}}"""
ACTIONS = {
    "Search": SEARCH.format("attn mul"),
    "Clear": KEY.format("Escape"),
    "Next op": KEY.format("j"),
    "Scroll": "ops.scrollTop += 40000",
}


def repeated(path, copy):
    """Writes the model's one part over and over, as the steps of one entry point."""
    build = read_build(read_artifact(path))
    (route,), (record,), (part,) = build.routes, build.table.records, build.parts.values()
    names = [f"copy{index}" for index in range(math.ceil(OPS / len(record.operations)))]

    def moved(op, name):
        origins = (replace(one, module_path=f"{name}.{one.module_path}".rstrip(".")) for one in op.origins)
        return replace(op, origins=tuple(origins))

    records = [
        replace(record, identifier=name, operations=[moved(op, name) for op in record.operations]) for name in names
    ]
    (step,) = route.steps
    steps = [replace(step, part=name, outputs=tuple(f"{name}.{one}" for one in step.outputs)) for name in names[:-1]]
    parts = {name: replace(part, signature=replace(part.signature, name=name)) for name in names}
    route = replace(route, steps=(*steps, replace(step, part=names[-1])))
    write_asset(replace(build, routes=(route,), parts=parts, table=replace(build.table, records=records)), copy)


def page_times(path):
    """Each is measured in the page, up to the end of its layout."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(path.as_uri())
        times = {"Load": [page.evaluate("performance.getEntriesByType('navigation')[0].domContentLoadedEventEnd")]}
        for name, action in list(ACTIONS.items()) * REPEATS:
            times.setdefault(name, []).append(page.evaluate(TIMED.format(action)))
        return [median(found) for found in times.values()]


def measure(name, path, folder):
    repeated(path, large := folder / "large.tmk")
    commands = seconds(diff, path, path), seconds(report, path, folder / "m.html")
    commands += (seconds(report, large, folder / "large.html"),)
    figures = [*(f"{one:.2f}" for one in commands), *(f"{one:.0f}" for one in page_times(folder / "large.html"))]
    print(f"| {name} | {' | '.join(figures)} |")


def main():
    in_page = (f"{one}, ms" for one in ("Load", *ACTIONS))
    print_header("Model", "diff, s", "report, s", "report at 20,000 ops, s", *in_page)
    for name, workload, folder in workloads(__doc__, ("smollm2",)):
        convert(workload.export(tracemark.export)).save_asset(folder / "m.tmk")
        measure(name, folder / "m.tmk", folder)


if __name__ == "__main__":
    main()

site_name: Tracemark
# The site is built from the repository's root, so that the pages' links also work as plain Markdown.
docs_dir: .
exclude_docs: |
  *
  !/*.md
  !/docs/**
  !/assets/**
  !/search/**
  !/examples/*.py
  !/tests/promises/interface.txt
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

plugins:
  - same-dir
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 2
            show_root_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            inherited_members: true
            members_order: source
            show_signature_annotations: true
            separate_signature: true
            line_length: 100
            show_if_no_docstring: true
            filters: ["!^_"]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  not_found: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: README.md
  - docs/tutorial.md
  - Guides:
      - docs/guides/installing.md
      - docs/guides/converting.md
      - docs/guides/migrating.md
      - docs/guides/hugging-face.md
      - docs/guides/checkpoints.md
      - docs/guides/precision.md
      - docs/guides/running.md
      - docs/guides/serving.md
      - docs/guides/gpu.md
      - docs/guides/other-runtimes.md
      - docs/guides/releasing.md
      - docs/guides/tensorrt.md
      - docs/guides/debugging.md
      - docs/guides/profiling.md
  - Reference:
      - docs/reference/glossary.md
      - docs/reference/api.md
      - docs/reference/command-line.md
      - docs/reference/converting.md
      - docs/reference/tracing.md
      - docs/reference/checking.md
      - docs/reference/semantics.md
      - docs/reference/operators.md
      - docs/reference/lowerings.md
      - docs/reference/hugging-face.md
      - docs/reference/text.md
      - docs/reference/checkpoints.md
      - docs/reference/precision.md
      - docs/reference/partitioning.md
      - docs/reference/runtime.md
      - docs/reference/batches.md
      - docs/reference/serving.md
      - docs/reference/bundles.md
      - docs/reference/clusters.md
      - docs/reference/triton.md
      - docs/reference/tensorrt.md
      - docs/reference/engines.md
      - docs/reference/compare.md
      - docs/reference/reduce.md
      - docs/reference/explain-and-profile.md
      - docs/reference/inspect-and-diff.md
      - docs/reference/gate.md
      - docs/reference/debug-records.md
      - docs/reference/files.md
      - docs/reference/safety.md
      - docs/reference/packages.md
      - docs/reference/runtime-versions.md
      - docs/reference/onnx-engines.md
      - docs/reference/performance.md
      - docs/reference/promises.md
      - CHANGELOG.md
  - Working on the compiler:
      - CONTRIBUTING.md
      - docs/internals/architecture.md
      - docs/internals/ir.md
      - docs/internals/fusions.md
      - docs/internals/asset-format.md
      - docs/internals/testing.md

site_name: kerascov
site_description: Find where a Keras model breaks, repair it, and prove the repair
strict: true
# So that the built pages can be opened from a folder, without a server.
use_directory_urls: false

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections

extra_css:
  - style.css

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# Only syntax that also reads well as plain Markdown.
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - What works with what: support.md
      - Glossary: glossary.md
  - Guides:
      - A pretrained image model: pretrained.md
      - A table: tables.md
      - Text: text.md
      - Series, sound and anomalies: signals.md
      - A regressor or segmenter: tasks.md
      - A function or a LiteRT file: black-boxes.md
      - A CI gate: ci.md
      - TF Serving and guards: serving.md
      - Accuracy without labels: monitoring.md
      - Your own threat or attack: extending.md
  - Find where it breaks:
      - The audit: audit.md
      - Comparing two models: comparing.md
      - Verdicts and metrics: verdicts.md
      - Robust accuracy: evaluation.md
      - Corruptions and movements: corruptions.md
      - Attacks: attacks.md
      - Fuzzing: fuzzing.md
      - CAGFuzz's generator: generative.md
      - Coverage: coverage.md
      - Surprise: surprise.md
  - Repair it and prove it:
      - Hardening: hardening.md
      - Selecting cases: selection.md
      - Certified accuracy: certification.md
      - Metrics: metrics.md
  - Look up:
      - Models, data and threats: models.md
      - Loading files: loading.md
      - Command line: command-line.md
      - GPUs and clusters: scaling.md
      - Performance: performance.md
  - API reference:
      - Public names: reference.md
      - Main functions: api/kerascov.md
      - Results: api/results.md
      - kc.certification: api/certification.md
      - kc.tasks: api/tasks.md
      - kc.threats: api/threats.md
      - kc.testing: api/testing.md
      - kc.callbacks: api/callbacks.md
      - kc.coverage: api/coverage.md
      - kc.surprise: api/surprise.md
      - kc.attacks: api/attacks.md
      - kc.fuzzing: api/fuzzing.md
      - kc.generative: api/generative.md
      - kc.selection: api/selection.md
      - kc.metrics: api/metrics.md
      - kc.layers: api/layers.md
      - kc.serving: api/serving.md
      - kc.studies: api/studies.md
      - kc.zoo: api/zoo.md
  - Research:
      - Studies: studies.md
      - The papers' claims: papers.md
  - Contribute:
      - Architecture: architecture.md
      - Development: development.md

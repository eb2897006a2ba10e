# Zensical reads this file.
site_name: kerascov
site_description: Find where a Keras model breaks, repair it, and prove the repair
# So that the built pages can be opened from a folder, without a server.
use_directory_urls: false

theme:
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections

extra_css:
  - style.css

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
  - Overview: index.md
  - Guides:
      - An image model: images.md
      - A table: tables.md
      - Text: text.md
      - Series, sound and anomalies: signals.md
  - Other jobs:
      - Audits, comparisons and gates: verdicts.md
      - Robust accuracy and attacks: evaluation.md
      - Coverage and fuzzing: coverage.md
      - Hardening: hardening.md
      - Certified accuracy: certification.md
      - Serving and monitoring: serving.md
      - Your own threat or attack: extending.md
      - Contributing: development.md
  - Look up:
      - Models, data and files: models.md
      - What works with what: support.md
      - Performance: performance.md
      - The papers' claims: papers.md
      - Glossary: glossary.md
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

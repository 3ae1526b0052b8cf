site_name: fstep
site_description: JAX-style training for PyTorch
site_dir: build/site
strict: true
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: readthedocs

markdown_extensions:
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/api/doctests.py]
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]

nav:
  - Start:
      - index.md
      - Coming from elsewhere: coming-from.md
      - sharp-edges.md
      - examples.md
      - glossary.md
  - The step:
      - step.md
      - transforms.md
      - optimizers.md
      - schedules.md
      - gradients.md
      - second-order.md
      - sweeps.md
      - scan.md
      - ppo.md
      - several-models.md
      - compile.md
      - memory.md
      - models.md
      - transformers.md
      - gpu.md
      - distributed.md
      - tensor-parallel.md
  - Around it:
      - data.md
      - checkpoints.md
      - logging.md
      - evaluation.md
      - fit.md
      - debugging.md
  - API reference:
      - api/step.md
      - api/transforms.md
      - api/loop.md
  - About:
      - performance.md
      - mesh-costs.md
      - checkpoint-format.md
      - architecture.md

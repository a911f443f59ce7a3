# Zensical reads this file. Build the manual with `make docs`.
site_name: determined_lite
# The site then works when it is opened from a folder.
use_directory_urls: false

theme:
  font: false # Web fonts would come from another host.
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.sections]

validation:
  invalid_links: true
  invalid_link_anchors: true

markdown_extensions:
  - admonition
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # A member without a docstring is not shown, and tests/release/surface.py takes it as private.
            filters: ["!^_"]
            heading_level: 3
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Get started:
      - get-started/install.md
      - get-started/tutorial.md
      - get-started/runs.md
      - get-started/from-determined.md
  - Guides:
      - guides/save-and-resume.md
      - guides/file-checkpoints.md
      - guides/data.md
      - guides/streams.md
      - guides/check-resume.md
      - guides/metrics.md
      - guides/media.md
      - guides/evaluators.md
      - guides/distributed.md
      - guides/stopping.md
      - guides/hangs.md
      - guides/divergence.md
      - guides/changing-course.md
      - guides/clusters/slurm.md
      - guides/clusters/kubernetes.md
      - guides/clusters/beaker.md
      - guides/clusters/determined-cluster.md
      - guides/searches.md
      - guides/web-page.md
      - guides/comparing.md
      - guides/results.md
      - guides/libraries/frameworks.md
      - guides/libraries/accelerate.md
      - guides/libraries/peft.md
      - guides/libraries/pytorch-trial.md
      - guides/libraries/client.md
      - guides/hooks.md
      - guides/secrets.md
      - guides/cleaning-up.md
      - guides/repair.md
      - guides/testing.md
      - guides/troubleshooting.md
  - Reference:
      - API:
          - reference/api/index.md
          - Core: reference/api/core.md
          - Data: reference/api/data.md
          - Runs: reference/api/runs.md
          - Hooks: reference/api/hooks.md
          - Integrations: reference/api/integrations.md
          - PyTorch trials: reference/api/pytorch.md
          - Client: reference/api/client.md
          - Storage: reference/api/storage.md
          - TensorBoard: reference/api/tensorboard.md
          - Testing: reference/api/testing.md
          - Errors: reference/api/errors.md
      - reference/commands.md
      - reference/variables.md
      - reference/experiment-file.md
      - reference/storage.md
      - reference/determined.md
      - reference/benchmarks.md
  - Internals:
      - internals/architecture.md
      - internals/formats.md
      - internals/ranks.md
      - internals/chaos-tests.md
      - internals/contributing.md

site_name: rankmesh
site_dir: build/site
use_directory_urls: false # So that the built pages also open straight from disk.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

nav:
  - index.md
  - tutorial.md
  - Manual:
      - running.md
      - collectives.md
      - communicators.md
      - windows.md
      - layouts.md
      - arrays.md
      - array-indexing.md
      - array-statistics.md
      - array-linalg.md
      - array-fft.md
      - array-files.md
      - array-scikit-learn.md
      - array-functions.md
      - training.md
      - autograd.md
      - jax.md
      - gradients.md
      - clusters.md
      - errors.md
      - recovery.md
      - migrating.md
      - mpi4py.md
      - mpi-files.md
      - mpi4py-package.md
      - compiled-libraries.md
      - settings.md
      - performance.md
  - Internals:
      - architecture.md
      - shared-memory.md
      - network.md
      - internals.md
      - testing.md
  - Reference:
      - reference/rankmesh.md
      - reference/array.md
      - reference/autograd.md
      - reference/gradients.md
      - reference/torch.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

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
          paths: [src]
          options:
            allow_inspection: false # Importing rankmesh.torch would need PyTorch.
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_if_no_docstring: true
            members_order: source
            # Base classes and constructors are internal. A class that users make turns on
            # `merge_init_into_class`.
            inherited_members: true
            show_bases: false
            filters: ["!^_"]
            # The annotations use internal aliases, and the overloads differ only in those.
            show_overloads: false
            show_attribute_values: false
            show_labels: false

site_name: jaxmf
site_description: From galaxy catalogues to cosmological constraints, in fast and differentiable JAX
site_dir: build/site

theme:
  name: readthedocs
  highlightjs: false

exclude_docs: |
  *.py

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            # Types are in the signatures, and a docstring names only the arguments that need words.
            docstring_options: { warnings: false }
            docstring_section_style: list
            extensions: [docs/parameters.py]
            # Checks and conversions that the library uses on itself.
            filters: ["!^_(?!_call__)", "!^(as|require)_", "!^(validate_catalog|checked_draws|followed_by|(measure|summarize)_details)$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Getting started: index.md
  - Guides:
      - A covariance from mocks: covariance.md
      - An emulator in your own model: emulation.md
      - Fitting an HOD: fitting.md
      - Your own statistic: custom-statistics.md
      - A whole analysis: analysis.md
      - Running on a cluster: cluster.md
      - Choosing settings: choosing.md
      - Moving from other codes: moving.md
  - The library:
      - Conventions: conventions.md
      - Boxes: boxes.md
      - Surveys: surveys.md
      - Two-point statistics: two-point.md
      - Cosmology: cosmology.md
      - Mocks: mocks.md
      - The forward model: forward-model.md
      - Inference: inference.md
      - Local f_NL: fnl.md
  - Commands and files:
      - jaxmf measure: command.md
      - jaxmf run: configuration.md
      - jaxmf fnl: fnl-command.md
      - Limits and formats: limits.md
  - Reference:
      - API: api.md
      - Validation: validation.md
      - Performance: performance.md
      - Architecture: architecture.md

# `make docs` builds the site.
site_name: jax_xsmm
docs_dir: build/pages
site_dir: build/site
theme: readthedocs
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - README.md
  - Using:
      - docs/frameworks.md
      - docs/accelerate.md
      - docs/performance.md
      - docs/precision.md
      - docs/scaling.md
      - CHANGELOG.md
  - Reference:
      - docs/reference.md
      - docs/dense.md
      - docs/attention.md
      - docs/convolution.md
      - docs/norms.md
      - docs/recurrent.md
      - docs/linear-recurrences.md
      - docs/brgemm.md
      - docs/flax.md
  - Internals:
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/formats.md
      - docs/testing.md
      - docs/benchmarks.md

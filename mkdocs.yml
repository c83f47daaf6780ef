site_name: gsvgd_jax
# The built site then opens from the disk, with no server.
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
extra_css: [site.css]
watch: [README.md, CHANGELOG.md, gsvgd_jax]

theme:
  name: readthedocs
  # Pygments colours the code instead, so that a page fetches nothing.
  highlightjs: false

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - tables
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: ["docs/hooks.py:FenceExamples"]
            docstring_style: null
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

# hooks.py makes index.md, changelog.md and api.md.
nav:
  - Home: index.md
  - Guide:
      - mathematics.md
      - targets.md
      - models.md
      - flows.md
      - wasserstein.md
      - studies.md
      - variants.md
      - designs.md
      - constants.md
      - claims.md
      - derivatives.md
      - scale.md
  - Reference:
      - api.md
      - limits.md
      - format.md
      - performance.md
      - benchmarks.md
      - architecture.md
      - changelog.md

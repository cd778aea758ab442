site_name: optax-ranger
strict: true
theme: readthedocs
exclude_docs: "*.py"
nav:
  - index.md
  - optimizers.md
  - learning-rate.md
  - states.md
  - resuming.md
  - data.md
  - Clusters: clusters.md
  - Devices: devices.md
  - Divergence: divergence.md
  - Monitoring: monitoring.md
  - Weights: weights.md
  - recipes.md
  - troubleshooting.md
  - Migrating: migrating.md
  - performance.md
  - training.md
  - accuracy.md
  - format.md
  - api.md
validation:
  omitted_files: warn
  links:
    anchors: warn
    unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]

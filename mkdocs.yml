site_name: pintune
site_description: Fix a trained model's mistakes while the answers that you pin stay as they are.
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [pymdownx.superfences, toc: {permalink: true}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            heading_level: 3
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: {warnings: false}
nav:
  - index.md
  - tutorial.md
  - How to:
      - harm.md
      - traffic.md
      - rounds.md
      - updates.md
      - serving.md
      - tasks.md
      - language-models.md
      - deploying.md
      - tables.md
      - regions.md
      - python.md
      - protect.md
      - sklearn.md
      - scale.md
      - pin-kinds.md
  - Reference:
      - api-workflow.md
      - api-modules.md
      - api-control.md
      - command-line.md
      - files.md
      - folders.md
      - glossary.md
  - Explanation:
      - choosing.md
      - promise.md
      - solver.md
      - benchmarks.md
  - The paper:
      - control.md
      - paper.md
      - control-examples.md

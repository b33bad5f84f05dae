site_name: Sightword
theme:
  font: false # no request to a font service
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            filters: ["!^_"]
            separate_signature: true
            show_root_heading: true
            show_source: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Walk-throughs: [counting-cells.md, inspecting-parts.md, sorting-photos.md]
  - Interfaces: [studio.md, cli.md, api.md, reference.md]
  - Inputs: [data.md, files.md, stacks.md, video.md]
  - Tasks: [methods.md, phase.md, whole-images.md, selecting.md, inspecting.md]
  - Results: [evaluation.md, tuning.md, batches.md, exporting.md]
  - Background: [terms.md, machines.md, model-file.md, licences.md, benchmarks.md, architecture.md]

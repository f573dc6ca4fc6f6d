site_name: Duetto
strict: true
use_directory_urls: false # so that the built site can be read from disk
exclude_docs: site_hook.py
hooks: [docs/site_hook.py]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

theme:
  name: material
  font: false # The site loads nothing from elsewhere.
  features: [navigation.indexes, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - index.md
  - Running jobs:
      - jobs/index.md
      - jobs/queue.md
      - jobs/resuming.md
      - jobs/interactive.md
      - jobs/code-and-containers.md
      - jobs/slurm.md
      - jobs/ray.md
      - jobs/hydra.md
      - jobs/workflows.md
      - jobs/python.md
  - Running a cluster:
      - admin/index.md
      - admin/service.md
      - admin/nodes.md
      - admin/rules.md
      - admin/topology.md
      - admin/monitoring.md
      - admin/security.md
      - admin/upgrading.md
  - Serving models:
      - serving/index.md
      - serving/models.md
      - serving/endpoint.md
      - serving/boards.md
      - serving/pipelines.md
  - Research:
      - research/index.md
      - research/comparing.md
      - research/logs.md
      - research/agents.md
      - research/training.md
      - research/policies.md
      - research/environments.md
      - research/workflows.md
  - evaluation.md
  - Contributing:
      - contributing.md
      - architecture.md
  - Reference:
      - reference/index.md
      - reference/commands.md
      - reference/settings.md
      - reference/python.md

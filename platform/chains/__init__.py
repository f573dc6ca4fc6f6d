"""The data types, files and cost models that pipelines and co-located networks share."""

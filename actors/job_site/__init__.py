"""This folder is first on every job's PYTHONPATH. Its modules run in the job's Python, which may not have Duetto."""

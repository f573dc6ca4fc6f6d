"""Ray actors that run the stages of pipelines and co-located networks, on devices leased from the queue."""

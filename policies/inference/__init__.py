"""What pipelines and co-location share: loading, cutting and profiling models, and running their steps."""

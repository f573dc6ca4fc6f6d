"""The HTTP server of an inference endpoint, which speaks the Open Inference Protocol."""

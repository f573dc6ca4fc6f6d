"""Finds the devices of a machine, and tells each job which ones it has."""

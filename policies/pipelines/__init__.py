"""Planning inference pipelines, changing plan as inputs change, and the built-in programs."""

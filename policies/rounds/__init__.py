"""Rounds: at each event, jobs are put in order and placed one by one, and running jobs left without room are stopped.

`dual`, `srpt`, `las` and `market` differ only in how they score jobs and places. The inner loop is compiled by Cython.
"""

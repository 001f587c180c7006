"""Moves a job's files to and from a cluster: its snapshot, and what it has on its volumes."""

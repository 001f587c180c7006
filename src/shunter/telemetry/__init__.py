"""Spans and metrics, derived from each job's transitions."""

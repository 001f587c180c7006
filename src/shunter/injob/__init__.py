"""Runs inside a job: standard library only, Python 3.9 and later.

Every import here delays the user's first line, so `typing` is never imported at run time.
"""

"""The first process of a pod that a client made: it starts the node's processes, and stays with them."""

SPEC_FILE, FUNCTION_FILE = "order.json", "function"
"""The files that a pod is sent beside our library: what to run, and the shipped function if there is one."""
PROJECT_FOLDER = "/shunter/project"
"""Where a pod or a container has the job's snapshot."""
ARCHIVE_FOLDER = "/shunter/snapshot"
"""Where a pod finds the archive of that snapshot."""

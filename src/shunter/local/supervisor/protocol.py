"""How a daemon and a supervisor speak, through files that share one path stem.

The daemon opens both FIFOs and the supervisor inherits them, so there is no moment at which a supervisor
exists and a new daemon cannot tell. No pid is involved, so a reused pid or a reboot misleads nobody.
"""

ORDER = ".order"
"""JSON: what to run. Written by the daemon, and removed by the supervisor once read."""
STATE = ".state"
"""JSON: what has happened. It is on disk before anything is started, so a step never starts twice."""
LOG = ".log"
CONTROL = ".control"
"""A FIFO, the supervisor's standard input. It takes `TERMINATE` and `KILL`."""
LIFELINE = ".lifeline"
"""A FIFO, the supervisor's standard output. A byte means that the state changed; end of file, that it is gone."""

TERMINATE = b"T"
KILL = b"K"

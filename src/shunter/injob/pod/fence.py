"""The script that takes a checkpoint folder away from an attempt that may still be writing to it.

That attempt's mount stays on the folder that it has, whatever its name. So the folder is replaced by a copy, and then
removed. It is run by `python3 -c` before each pod of a later attempt. The leading pod does the work, and the others
wait for the mark that it leaves. Every step may be cut short and done again. `fence.sh` does the same with no Python.
"""

import os
import shutil
import sys
import time

_TRIES = 3
"""A copy fails if the old attempt removes a file meanwhile, and might then lack the one that replaced it."""


def replace_by_copy(folder: str, mark: str) -> None:
    """Put a copy of the folder in its place, write the mark, and remove the original."""
    copy, old = folder + ".copy", mark + ".old"
    if os.path.isdir(folder) and not os.path.isdir(old):
        for tries_left in reversed(range(_TRIES)):
            shutil.rmtree(copy, ignore_errors=True)
            try:
                shutil.copytree(folder, copy, symlinks=True)
                break
            except OSError:
                if not tries_left:
                    raise
        os.rename(folder, old)
    if os.path.isdir(copy):
        os.rename(copy, folder)
    open(mark, "w").close()
    shutil.rmtree(old, ignore_errors=True)


if __name__ == "__main__":
    folder, mark, role = sys.argv[1:]
    # The parent is listed, since an NFS client would go on believing for a while that a name is absent.
    while os.path.basename(mark) not in os.listdir(os.path.dirname(mark)):
        replace_by_copy(folder, mark) if role == "lead" else time.sleep(0.1)

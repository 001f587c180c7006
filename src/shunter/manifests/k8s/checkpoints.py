"""Gives a pod its job's checkpoint folder, on the volume that its template names for that."""

from importlib.resources import files

from shunter.injob import variables
from shunter.manifests.k8s.requests import container_named, mappings
from shunter.model.workloads import Object

VOLUME = "shunter-checkpoints"
MOUNT = "/shunter/checkpoints"
AFTER_MOUNTS = "/shunter/after/"
"""The start of the paths at which a pod has the checkpoint folders of its job's prerequisites."""
_PARENT = "checkpoints"
_CUT_OFF = ".cut-off-"


def folder_of(name: str, uid: str) -> str:
    """Return the path on its claim of the checkpoint folder of the job with this name and uid."""
    return f"{_PARENT}/{name}-{uid[:8]}"


def paths_of(name: str, uid: str, attempts: int) -> list[str]:
    """Return every path on its claim that a job's checkpoints can have, with what `with_fence` may leave."""
    folder = folder_of(name, uid)
    marks = [f"{folder}{_CUT_OFF}{number}" for number in range(1, attempts)]
    return [folder, f"{folder}.copy", *marks, *(f"{mark}.old" for mark in marks)]


def claim_in(spec: Object) -> str:
    """Return the name of the claim on which a pod with this spec keeps checkpoints, or ""."""
    volume = next((each for each in mappings(spec.get("volumes")) if each.get("name") == VOLUME), {})
    return str((volume.get("persistentVolumeClaim") or {}).get("claimName", ""))


def with_folders(spec: Object, container: str, folder: str | None) -> Object:
    """Return the pod's spec with `folder` mounted in its main container, and the variables that name its folders.

    The folder is mounted only if the spec has a claim for it.
    """
    main = container_named(spec, container)
    mounts, told = list(main.get("volumeMounts") or ()), {}
    if folder and claim_in(spec):
        mounts.append({"name": VOLUME, "mountPath": MOUNT, "subPath": folder})
        told[variables.CHECKPOINT_DIR] = MOUNT
    if earlier := [each["mountPath"] for each in mounts if each.get("mountPath", "").startswith(AFTER_MOUNTS)]:
        told[variables.AFTER_DIRS] = ":".join(earlier)
    if not told:
        return spec
    env = [*({"name": name, "value": value} for name, value in told.items()), *(main.get("env") or ())]
    changed = main | {"volumeMounts": mounts, "env": env}
    return spec | {"containers": [changed if each is main else each for each in spec["containers"]]}


def with_fence(spec: Object, container: str, folder: str, cut_off_attempt: int, leads: bool) -> Object:
    """Return the pod's spec with an init container that keeps an attempt that was cut off from writing to `folder`.

    It runs in the job's image and as its user, so that the files keep their owner. One pod of the attempt `leads`.
    """
    main, scripts = container_named(spec, container), files("shunter.injob.pod")
    if any(each.get("name", "").startswith(variables.PARCEL) for each in main.get("env") or ()):
        program = [main["command"][0], "-I", "-c", (scripts / "fence.py").read_text()]
    else:
        program = ["sh", "-c", (scripts / "fence.sh").read_text(), "fence"]
    path = f"/shunter/{folder}"
    command = [*program, path, f"{path}{_CUT_OFF}{cut_off_attempt}", "lead" if leads else "wait"]
    resources = {
        part: _cpu_and_memory(amounts) for part, amounts in (main.get("resources") or {}).items() if part != "claims"
    }
    fence = {key: main[key] for key in ("image", "imagePullPolicy", "securityContext") if key in main} | {
        "name": "shunter-fence",
        "command": [word.replace("$", "$$") for word in command],
        "volumeMounts": [{"name": VOLUME, "mountPath": f"/shunter/{_PARENT}", "subPath": _PARENT}],
        "resources": resources,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return spec | {"initContainers": [fence, *(spec.get("initContainers") or ())]}


def _cpu_and_memory(amounts: Object) -> Object:
    """Return only these amounts. A ResourceQuota may demand them, and an init container adds nothing up to them."""
    return {name: amount for name, amount in amounts.items() if name in ("cpu", "memory")}

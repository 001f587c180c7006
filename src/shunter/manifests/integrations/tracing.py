"""Gives `TRACEPARENT` to the pods that another controller makes for a queued job.

A job's variables cannot change once it exists, but its templates' annotations can while it is suspended. So admission
annotates the templates, and a webhook turns those annotations into variables of each new pod.
"""

from shunter.injob import variables
from shunter.manifests.integrations.common import annotation_of, label_of
from shunter.manifests.integrations.framework import Framework
from shunter.manifests.k8s import names
from shunter.manifests.parsing.paths import at, with_value
from shunter.model.workloads import Object

_ANNOTATIONS = ("metadata", "annotations")
_VARIABLES = {names.TRACEPARENT: variables.TRACEPARENT, names.TRACESTATE: variables.TRACESTATE}


def with_trace_variables(pod: Object) -> Object:
    """Return the pod with its trace annotations as variables of each container that has no `TRACEPARENT` of its own.

    A pod without a job's uid label, or without the annotation, is returned as it is.
    """
    if not (label_of(pod, names.JOB_UID) and annotation_of(pod, names.TRACEPARENT)):
        return pod
    added = [
        {"name": name, "value": value.replace("$", "$$")}
        for key, name in _VARIABLES.items()
        if (value := annotation_of(pod, key))
    ]

    def with_variables(container: Object) -> Object:
        own = container.get("env") or []
        has_its_own = any(each["name"] == variables.TRACEPARENT for each in own)
        return container if has_its_own else container | {"env": [*added, *own]}

    return dict(with_value(pod, ("spec", "containers"), list(map(with_variables, pod["spec"]["containers"]))))


def with_trace_annotations(framework: Framework, manifest: Object, traceparent: str, state: str = "") -> Object:
    """Return the job with `traceparent` and the tracestate `state` as annotations of each of its pod templates.

    An empty value takes its annotation off.
    """
    given = {key: value for key, value in ((names.TRACEPARENT, traceparent), (names.TRACESTATE, state)) if value}
    for part in framework.parts(manifest):
        if not (template := part.changeable(manifest)):
            continue
        present = at(template, _ANNOTATIONS) or {}
        wanted = {key: value for key, value in present.items() if key not in _VARIABLES} | given
        if wanted != present:
            manifest = part.changed(manifest, with_value(template, _ANNOTATIONS, wanted or None))
    return manifest

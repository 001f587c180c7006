"""Reads the files that describe frameworks: those that are built in, and users' own."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib.resources import files

from shunter.manifests.integrations.batch import JOB
from shunter.manifests.integrations.framework import CountField, EndRule, Framework, PodsRule, Wrapping
from shunter.manifests.parsing.documents import read_documents
from shunter.manifests.parsing.fields import Field, Origin
from shunter.manifests.parsing.paths import Matcher, Path
from shunter.manifests.parsing.problems import Report
from shunter.model.workloads import ApiKind

__all__ = ["MPI_JOB_V2", "TRAINING_APIS", "Framework", "read_frameworks"]

_BUILT_IN = ("job.yaml", "jobset.yaml", "rayjob.yaml", "raycluster.yaml", "rayservice.yaml", "appwrapper.yaml")
_KIND = re.compile(r"([A-Z][A-Za-z0-9]*)\.(v[0-9][a-z0-9]*)\.([a-z0-9][-a-z0-9.]*)")
_PATH = re.compile(r"[\w-]+(\.[\w-]+)*")
_V1_KINDS = ("PyTorchJob", "TFJob", "XGBoostJob", "JAXJob", "PaddleJob", "MXJob", "MPIJob")
TRAINING_APIS = (
    ApiKind("trainer.kubeflow.org", "v1alpha1", "TrainJob", "trainjobs"),
    *(ApiKind("kubeflow.org", "v1", kind, f"{kind.lower()}s") for kind in _V1_KINDS),
)
MPI_JOB_V2 = ApiKind("kubeflow.org", "v2beta1", "MPIJob", "mpijobs")
"""The MPI Operator's version of MPIJob. It is the same resource, so such jobs are also among those of v1."""
_NATIVE = {api.framework for api in (JOB, *TRAINING_APIS)}


def read_frameworks(texts: Iterable[str], sources: Sequence[str] = ()) -> list[Framework]:
    """Return the built-in frameworks and those that `texts` describe.

    A user's replaces a built-in one of the same kind. `sources` are what errors call the texts.
    """
    report, own = Report(), dict[str, Framework]()
    for index, text in enumerate(texts):
        source = sources[index] if index < len(sources) else f"framework file {index + 1}"
        roots = list(_parse_documents(text, source, report))
        if not roots:
            report.raise_problems()
            report.error(source, 0, "describes no framework")
        for root in roots:
            framework = _read_framework(root)
            api = framework.api
            if api.framework in _NATIVE:
                root["kind"].error(f"Shunter knows {api.kind} already, so it needs no framework file")
            elif api.kind and own.setdefault(api.framework, framework) != framework:
                root["kind"].error(f"{api.kind} is described twice; keep one of them")
    report.raise_problems()
    return list(({each.api.framework: each for each in _built_in_frameworks()} | own).values())


@cache
def _built_in_frameworks() -> tuple[Framework, ...]:
    report, folder = Report(), files(__package__) / "built_in"
    roots = (root for name in _BUILT_IN for root in _parse_documents((folder / name).read_text("utf-8"), name, report))
    frameworks = tuple(map(_read_framework, roots))
    report.raise_problems()
    return frameworks


def _parse_documents(text: str, source: str, report: Report) -> Iterator[Field]:
    """Yield each document of the text as a field."""
    return (Field(Origin(report, source), node, node.line) for node in read_documents(text, source, report))


def _read_framework(root: Field) -> Framework:
    serves, wraps = root["serves"].flag(), root["wraps"]
    endings = [root[key] if serves else root[key].required() for key in ("succeeded", "failed")]
    succeeded, failed = (tuple(map(_read_end_rule, each.items(least=0 if serves else 1))) for each in endings)
    framework = Framework(
        api=_read_kind(root["kind"].required(), root["plural"]),
        suspend_path=tuple(map(str, _read_path(root["suspend"].required()) or ())),
        pods=tuple(map(_read_pods_rule, root["pods"].required().items(least=1))),
        succeeded=succeeded,
        failed=failed,
        refusals=tuple(map(_read_refusal, root["refuse"].items())),
        stops=tuple(map(_read_stop, root["stop"].items())),
        frozen=tuple(map(_read_frozen, root["frozen"].items())),
        wraps=_read_wrapping(wraps) if wraps else None,
    )
    root.finish()
    return framework


def _read_frozen(field: Field) -> tuple[Path, Matcher, str]:
    return _read_path(field["path"].required()) or (), _read_matcher(field), field["because"].required().text()


def _read_wrapping(field: Field) -> Wrapping:
    each, additions = (_read_path(field[key].required()) or () for key in ("each", "additions"))
    return Wrapping(each, additions, _read_path(field["declared"]))


def _read_kind(field: Field, plural: Field) -> ApiKind:
    """Read `Kind.version.group` and the plural into an ApiKind."""
    match = _KIND.fullmatch(field.text().strip())
    if field and not match:
        field.error(f"{field.shown} is not Kind.version.group, such as JobSet.v1alpha2.jobset.x-k8s.io")
    kind, version, group = match.groups() if match else ("", "", "")
    if plural.required() and not re.fullmatch(r"[a-z][-a-z0-9]*", plural.text()):
        plural.error(f"{plural.shown} is not the kind's plural in lower case, as `kubectl api-resources` shows it")
    return ApiKind(group, version, kind, plural.text())


def _read_path(field: Field) -> Path | None:
    return _parse_path(field, field.text()) if field else None


def _parse_path(field: Field, text: str) -> Path:
    """Split a dotted path into its keys, and report a malformed one on `field`."""
    text = text.strip().removeprefix(".")
    if not _PATH.fullmatch(text):
        hint = "; to go through a list, name it under `each`" if "[" in text or "*" in text else ""
        field.error(f"must be keys joined by dots, such as spec.template{hint}")
    return tuple(text.split("."))


def _read_pods_rule(field: Field) -> PodsRule:
    replicas = field["replicas"]
    factors = replicas.items(least=1) if isinstance(replicas.value, list) else [replicas] if replicas else []
    each = _read_path(field["each"])
    return PodsRule(
        each=each,
        role=field["role"].text("" if each else "main"),
        role_from=_read_path(field["roleFrom"]),
        template=_read_path(field["template"].required()) or (),
        replicas=tuple(map(_read_count_field, factors)),
        test=_read_matcher(field),
        requests=_read_requests(field["requests"]),
        sidecar=_read_requests(field["sidecar"]),
        vital=field["vital"].flag(),
    )


def _read_requests(field: Field) -> dict[str, str]:
    return {name: str(amount.value) for name, amount in field.entries().items() if amount.quantity() is not None}


def _read_count_field(field: Field) -> CountField:
    if isinstance(field.value, dict):
        path = _read_path(field["field"].required()) or ()
        return CountField(path, _read_path(field["atLeast"]), _read_path(field["atMost"]))
    if isinstance(field.value, int):
        field.error("must name the field that holds the count, such as spec.replicas; leave it out for one pod")
    return CountField(_read_path(field) or ())


def _read_matcher(field: Field) -> Matcher:
    """Read the `when` and `unless` keys of a rule."""
    when, unless = (
        {_parse_path(values, path): _read_values(values) for path, values in field[key].entries().items()}
        for key in ("when", "unless")
    )
    return Matcher(when, unless)


def _read_values(field: Field) -> tuple[object, ...]:
    """Read one scalar, or a list of scalars."""
    values = field.items(least=1) if isinstance(field.value, list) else [field]
    for value in values:
        if isinstance(value.value, list | dict):
            value.error(f"must be a value or a list of values, not {value.shown}")
    return tuple(value.value for value in values)


def _read_end_rule(field: Field) -> EndRule:
    condition, matcher = field["condition"].text(), _read_matcher(field)
    ending = EndRule(condition=condition, test=matcher, message=_read_path(field["message"]))
    if not (ending.condition or ending.test.when):
        field.error("needs `condition: TYPE`, or `when: {PATH: VALUE}`")
    return ending


def _read_stop(field: Field) -> tuple[Matcher, dict[str, str]]:
    """Read a `stop` rule: the state that it matches, and the status that then makes the controller stop."""
    test = _read_matcher(field)
    if not test.when:
        field.error("needs `when: {PATH: VALUE}`")
    return test, {key: value.text() for key, value in field["status"].required().entries().items()}


def _read_refusal(field: Field) -> tuple[Matcher, str]:
    """Read a `refuse` rule: the jobs that it matches, and the reason to give."""
    test = _read_matcher(field)
    if test == Matcher():
        field.error("needs `when` or `unless`")
    return test, field["because"].required().text()

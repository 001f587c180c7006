"""The webhook configurations: which requests the API server sends to the operator.

A call costs the API server about as much as a write, and fails while no replica of the operator is up. So
`matchConditions` skip the call for every request in which there is nothing to check or change.
"""

import json
from collections.abc import Iterable

from shunter.install.crds import KUEUE, WORKLOAD
from shunter.install.endpoint import GPU_PODS, MUTATE, TRIAL_PODS, VALIDATE, client_config
from shunter.install.labels import our_object
from shunter.install.scope import Scope
from shunter.kube.gpu_sharing import terms_of
from shunter.kube.operator_options import CONFIG_MAP, FIELD_MANAGER, NAME, Options
from shunter.manifests.hami.config import DeviceConfig
from shunter.manifests.hami.policy import OPT_OUT, SharingPolicy
from shunter.manifests.integrations.serving import SERVING_KINDS
from shunter.manifests.k8s import kinds
from shunter.manifests.k8s.kinds import POD
from shunter.manifests.k8s.names import QUEUE, RECORD, TRACEPARENT
from shunter.model.queues import GPU
from shunter.model.workloads import ApiKind, Object

_ACCOUNT_PREFIX = "system:serviceaccount:"
_TIMEOUT_SECONDS = 10
_NAME_LABEL = "kubernetes.io/metadata.name"
_WRITES = ["CREATE", "UPDATE"]


def _has_key(subject: str, field: str, key: str) -> str:
    """Return the CEL condition that the subject's labels or annotations have this key."""
    return f"{subject}.metadata.?{field}[?'{key}'].hasValue()"


def _own_keys_differ(field: str) -> str:
    """Return the CEL condition that one of our or Kueue's labels or annotations has changed."""
    new, old = (f"{subject}.metadata.?{field}.orValue({{}})" for subject in ("object", "oldObject"))
    heeded = f"(key.startsWith('{NAME}/') || key.startsWith('{KUEUE}/'))"
    changed = f"{new}.exists(key, {heeded} && !(key in {old} && {old}[key] == {new}[key]))"
    return f"{new} != {old} && ({changed} || {old}.exists(key, {heeded} && !(key in {new})))"


_SPEC_DIFFERS = (
    "request.kind.kind == 'Pod' ? object.spec != oldObject.spec"
    " : object.metadata.?generation != oldObject.metadata.?generation"
)
_OWNERS_DIFFER = "object.metadata.?ownerReferences != oldObject.metadata.?ownerReferences"
_IS_NEW_OR_CHANGED = (
    f"oldObject == null || {_own_keys_differ('labels')} || {_own_keys_differ('annotations')}"
    f" || request.?subResource.orValue('') != 'status' && (({_SPEC_DIFFERS}) || {_OWNERS_DIFFER})"
)
_BEARS_RECORD = _has_key("object", "annotations", RECORD)
_HAD_RECORD = _has_key("oldObject", "annotations", RECORD)
_RECORD_NEEDS_MUTATION = f"oldObject == null ? {_BEARS_RECORD} : {_HAD_RECORD} && !{_BEARS_RECORD}"
_IS_SUSPENDED_JOB = "request.kind.group == 'batch' && object.?spec.?suspend.orValue(false) == true"
_QUEUED_NEEDS_MUTATION = (
    f"oldObject == null ? {_BEARS_RECORD} || !({_IS_SUSPENDED_JOB})"
    f" : {_HAD_RECORD} && !({_BEARS_RECORD} && {_has_key('object', 'labels', QUEUE)})"
)
_SERVING_IS_EDITED = f"object.spec != oldObject.spec || {_own_keys_differ('labels')}"
_NEW_PODS = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}
_OWNERS = "object.metadata.?ownerReferences.orValue([])"
_MAY_BE_OF_A_TRIAL = f"{_OWNERS}.exists(o, !(o.apiVersion == 'apps/v1' || o.apiVersion == 'v1' && o.kind == 'Node'))"
"""The condition that a pod may be a trial's: it has an owner that is neither of `apps/v1` nor a Node.

The pods of `apps/v1` kinds never end, and a Node owns only static pods.
"""


def service_account_user(options: Options) -> str:
    """Return the user name of the operator's service account."""
    return f"{_ACCOUNT_PREFIX}{options.system_namespace}:{NAME}"


def configurations(options: Options, user: str) -> dict[ApiKind, Object]:
    """Return the mutating and the validating webhook configuration, by kind. `user` is the operator's user name."""
    scope = Scope.of(options)
    exempt = ["kube-system", options.system_namespace]

    def webhook(name: str, path: str, rules: list[Object], condition: str, **settings: object) -> Object:
        """Return one webhook, which is called for requests that meet the condition and are not the operator's."""
        return {
            "name": f"{name}.{NAME}.{options.system_namespace}.svc",
            "admissionReviewVersions": ["v1"],
            "clientConfig": client_config(options, path),
            "failurePolicy": "Fail",
            "sideEffects": "None",
            "timeoutSeconds": _TIMEOUT_SECONDS,
            "rules": rules,
            "namespaceSelector": {"matchExpressions": [{"key": _NAME_LABEL, "operator": "NotIn", "values": exempt}]},
            "matchConditions": [
                {"name": "not-the-operator", "expression": _not_from_operator(user)},
                {"name": "has-something-to-judge", "expression": condition},
            ],
        } | settings

    labelled = {"matchExpressions": [{"key": QUEUE, "operator": "Exists"}]}
    queued, serving = _rules(scope.queued), _rules(SERVING_KINDS if POD in scope.queued else ())
    mutating = [
        webhook("training", MUTATE, _rules(scope.training), _RECORD_NEEDS_MUTATION),
        webhook("studies", MUTATE, _rules(scope.tuning[:1]), f"oldObject == null || ({_SPEC_DIFFERS})"),
        webhook("queued", MUTATE, queued, _QUEUED_NEEDS_MUTATION, objectSelector=labelled),
        webhook("serving", MUTATE, serving, f"oldObject == null || {_SERVING_IS_EDITED}", objectSelector=labelled),
    ]
    if scope.tuning:
        # This webhook may add a container, so it comes before the GPU webhooks, which must see every container.
        trials = webhook("trials", TRIAL_PODS, [_NEW_PODS], _MAY_BE_OF_A_TRIAL, failurePolicy="Ignore")
        mutating.append(_also_for_bare_trials(trials) | {"reinvocationPolicy": "IfNeeded"})
    elif scope.frameworks:
        # With tuning on, the trials' webhook adds the trace's variables too, which saves a call.
        traced = _has_key("object", "annotations", TRACEPARENT)
        mutating.append(webhook("traces", TRIAL_PODS, [_NEW_PODS], traced, failurePolicy="Ignore"))
    if options.scheduler_name:
        heeded = {"key": OPT_OUT, "operator": "NotIn", "values": ["ignore"]}
        not_ours = {"key": _NAME_LABEL, "operator": "NotIn", "values": [options.system_namespace]}
        terms = terms_of(options)
        shares = _asks_for_a_share(terms)
        # A pod with a share cannot run without the webhook, so it is refused while the operator is down. A pod with
        # whole cards can, so it is let through.
        for name, condition, policy in (
            ("gpu-shares", shares, "Fail"),
            ("gpus", f"({_may_use_cards(terms.config)}) && !({shares})", "Ignore"),
        ):
            gpus = webhook(
                name,
                GPU_PODS,
                [_NEW_PODS],
                condition,
                admissionReviewVersions=["v1", "v1beta1"],
                failurePolicy=policy,
                namespaceSelector={"matchExpressions": [dict(not_ours), dict(heeded)]},
                objectSelector={"matchExpressions": [dict(heeded)]},
            )
            mutating.append(_also_for_bare_trials(gpus))
    validating = [
        webhook("training", VALIDATE, _rules([*scope.submitted, *scope.runtimes]), _IS_NEW_OR_CHANGED),
        webhook("queues", VALIDATE, _rules(scope.queues), _IS_NEW_OR_CHANGED),
        # The operator undoes what gets past it, and Kueue must not depend on it.
        webhook(
            "workloads", VALIDATE, _rules([WORKLOAD]), f"oldObject == null || ({_SPEC_DIFFERS})", failurePolicy="Ignore"
        ),
        webhook("queued", VALIDATE, queued + serving, _IS_NEW_OR_CHANGED, objectSelector=labelled),
        webhook(
            "settings",
            VALIDATE,
            _rules([kinds.CONFIG_MAP]),
            f"request.?name.orValue('') == '{CONFIG_MAP}'",
            namespaceSelector={"matchLabels": {_NAME_LABEL: options.system_namespace}},
            failurePolicy="Ignore",
        ),
    ]
    return {
        kind: our_object(kind, NAME, webhooks=[each for each in webhooks if each["rules"]])
        for kind, webhooks in ((kinds.MUTATING, mutating), (kinds.VALIDATING, validating))
    }


def _also_for_bare_trials(webhook: Object) -> Object:
    """Widen the webhook, in place, to the pods that a Trial owns directly, and return it.

    The operator makes such a pod itself, and its own requests are otherwise not sent to the webhooks.
    """
    webhook["matchConditions"][0]["expression"] += f" || {_OWNERS}.exists(o, o.kind == 'Trial')"
    return webhook


def _may_use_cards(config: DeviceConfig) -> str:
    """Return the CEL condition for the pods that the GPU webhook may have to change."""
    if config.overwrite_env or config.gpu_core_policy != "default":
        return "true"
    return _requests_any([*config.names.values(), config.resource_priority_name])


def _asks_for_a_share(terms: SharingPolicy) -> str:
    """Return the CEL condition that a pod asks for part of a card, and leaves the choice of scheduler to us."""
    config = terms.config
    names = [own for usual, own in config.names.items() if usual != GPU or config.default_memory]
    schedulers = json.dumps(["", terms.scheduler, *(["default-scheduler"] if terms.overwrites_default else [])])
    return f"object.spec.?schedulerName.orValue('') in {schedulers} && ({_requests_any(names)})"


def _requests_any(resources: list[str]) -> str:
    """Return the CEL condition that a container of the pod has a request or a limit for one of these resources."""
    asks = " || ".join(f"c.?resources.?{part}[?name].hasValue()" for part in ("limits", "requests"))
    return " || ".join(
        f"object.spec.?{key}.orValue([]).exists(c, {json.dumps(resources)}.exists(name, {asks}))"
        for key in ("containers", "initContainers")
    )


def _not_from_operator(user: str) -> str:
    """Return the CEL condition that a request is not from the operator, which runs as this user."""
    other = f"request.userInfo.username != {json.dumps(user, ensure_ascii=False)}"
    if user.startswith(_ACCOUNT_PREFIX):
        return other
    # A person runs the operator as themselves, and their own writes are judged like anyone's.
    return f"{other} || request.?options.?fieldManager.orValue('') != '{FIELD_MANAGER}'"


def _rules(apis: Iterable[ApiKind]) -> list[Object]:
    """Return the webhook rules that match the creation and update of these kinds."""
    plurals: dict[tuple[str, str], list[str]] = {}
    for api in apis:
        plurals.setdefault((api.group, api.version), []).extend(_resources(api))
    return [
        {
            "apiGroups": [group],
            "apiVersions": [version, "v1beta1"] if group == KUEUE else [version],
            "resources": resources,
            "operations": list(_WRITES),
        }
        for (group, version), resources in plurals.items()
    ]


def _resources(api: ApiKind) -> list[str]:
    """Return the resources and subresources through which an object of this kind can be changed.

    Unlike a custom kind's, the status subresource of a pod or a Job can change labels and annotations.
    """
    subresources = {"core/Pod": ("status", "resize"), "batch/Job": ("status",)}.get(api.framework, ())
    return [api.plural, *(f"{api.plural}/{name}" for name in subresources)]

"""The verdict on a new pod that may belong to a trial."""

import logging

from shunter.kubernetes.api import Api, ApiError
from shunter.kubernetes.options import Options
from shunter.kubernetes.rivals import Rivals
from shunter.kubernetes.tuning.owners import trial_of
from shunter.kubernetes.webhooks.reviews import Request, Verdict
from shunter.manifests.paths import json_patch, with_value
from shunter.manifests.tuning.injection import Reach, inject
from shunter.manifests.tuning.names import EXPERIMENT

_log = logging.getLogger(__name__)


class TrialPods:
    def __init__(self, api: Api, options: Options, rivals: Rivals) -> None:
        self._api, self._rivals = api, rivals
        self._reach = Reach(options.db_manager_address, options.collector_image)

    async def mutate(self, request: Request) -> Verdict:
        pod = request.new
        if request.framework != "core/Pod" or request.old or self._rivals.owner_of(EXPERIMENT.framework):
            return Verdict()
        try:
            trial = await trial_of(self._api, with_value(pod, ("metadata", "namespace"), request.namespace))
        except ApiError as error:
            # Most pods are of no trial, and must not suffer for it.
            _log.warning("cannot tell whether a new pod in %s is of a trial: %s", request.namespace, error)
            return Verdict()
        return Verdict(patch=json_patch(pod, inject(pod, trial, self._reach))) if trial else Verdict()

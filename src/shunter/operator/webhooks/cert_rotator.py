"""Keeps the certificate fresh, and keeps all that calls the webhooks trusting it.

Every replica does this. Each write names the version that it was worked out from, so of racing replicas one wins, and
the others go by what it wrote.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from shunter.install import crd_conversion
from shunter.install.endpoint import CERTIFICATE_SECRET, hosts
from shunter.install.labels import our_object
from shunter.install.namespaces import DISOWN, SHARED_NAMESPACES, should_disown
from shunter.install.registration import configurations
from shunter.kube.api.async_client import Api, ApiError
from shunter.kube.api.retries import backoff
from shunter.kube.informer import Watch, Watches
from shunter.kube.operator_options import NAME, Options
from shunter.kube.upstream_controllers import KUEUE, UpstreamControllers
from shunter.manifests.k8s import kinds
from shunter.model.workloads import ApiKind, Object
from shunter.operator.webhooks.certificates import Certificates, read_certificates, renewed

_WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 20
_LONGEST_SLEEP_SECONDS = 3600
"""The event loop's clock stands still while a machine sleeps, and a certificate's does not."""
_log = logging.getLogger(__name__)


class CertRotator:
    """Issues and renews the webhooks' certificate, and does the other upkeep that an installed operator needs."""

    def __init__(self, api: Api, watches: Watches, options: Options) -> None:
        self._api, self._options, self._hosts = api, options, hosts(options)
        self._changed = asyncio.Event()
        self._registered = not options.webhook_url
        self._disowned = False
        self.upstream = UpstreamControllers(watches, options, self._changed.set)

        def watch(kind: ApiKind, name: str, namespace: str = "") -> Watch:
            named = f"metadata.name={name}"
            return watches.add(
                kind, lambda *_: self._changed.set(), namespace=namespace, field_selector=named, required=False
            )

        watch(kinds.SECRET, CERTIFICATE_SECRET, options.system_namespace)
        self._configurations = [watch(kind, NAME) for kind in (kinds.MUTATING, kinds.VALIDATING)]
        self._crds = [watch(kinds.CRD, name) for name in crd_conversion.KUEUE_CRDS]

    async def run(self, present: Callable[[Certificates], None], trusted: Callable[[], None]) -> None:
        """Keep the certificate and its callers up to date until cancelled.

        It calls `present` with the certificates to serve, and `trusted` whenever the admission webhooks can be called.
        """
        failures, complaint = 0, ""
        while True:
            self._changed.clear()
            try:
                certificates = await self._current_certificates()
                present(certificates)
                is_installed = await self._inject_ca_bundle(certificates.bundle)
                trusted()
                if is_installed:
                    await self._update_conversion(certificates.bundle)
                    await self._disown_namespaces()
                failures, complaint, pause = 0, "", min(certificates.renew_at - time.time(), _LONGEST_SLEEP_SECONDS)
            except ApiError as error:
                if error.status != 409 and str(error) != complaint:
                    _log.warning("cannot set up the webhooks: %s", complaint := str(error))
                failures += 1
                pause = backoff(failures, _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._changed.wait()

    async def _current_certificates(self) -> Certificates:
        """Read the certificates from their Secret, and issue or renew them there if that is due."""
        namespace = self._options.system_namespace
        secret = await self._api.get(kinds.SECRET, namespace, CERTIFICATE_SECRET)
        held = read_certificates(secret.get("data") or {}) if secret else None
        fresh = renewed(held, self._hosts, time.time(), self._options.certificate_seconds)
        if fresh is not held:
            data = fresh.secret_data()
            if secret:
                await self._api.replace(kinds.SECRET, secret | {"data": data})
            else:
                secret = our_object(kinds.SECRET, CERTIFICATE_SECRET, namespace, data=data)
                await self._api.create(kinds.SECRET, secret)
            _log.info("%s the webhooks' certificate", "renewed" if held else "issued")
        return fresh

    async def _inject_ca_bundle(self, bundle: str) -> bool:
        """Write the CA bundle into the webhook configurations, and return whether they exist.

        Deleting them is how an uninstall begins, so they stay deleted. Only with `--webhook-url` does the first call
        create them.
        """
        if not self._registered:
            await self._register(bundle)
            return True
        found = [(watch.kind, each) for watch in self._configurations if (each := watch.get("", NAME))]
        for kind, configuration in found:
            webhooks = configuration.get("webhooks") or ()
            if kind and any(each["clientConfig"].get("caBundle") != bundle for each in webhooks):
                patch = {
                    "metadata": {"resourceVersion": configuration["metadata"]["resourceVersion"]},
                    "webhooks": [{"name": each["name"], "clientConfig": {"caBundle": bundle}} for each in webhooks],
                }
                await self._api.patch(kind, "", NAME, patch, style="strategic")
        return bool(found)

    async def _register(self, bundle: str) -> None:
        """Create or replace the webhook configurations, for an operator that is called at `--webhook-url`."""
        review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
        user = (await self._api.request("POST", _WHO_AM_I, body=review))["status"]["userInfo"]["username"]
        for kind, configuration in configurations(self._options, user).items():
            for webhook in configuration["webhooks"]:
                webhook["clientConfig"]["caBundle"] = bundle
            if found := await self._api.get(kind, "", NAME):
                await self._api.replace(kind, found | {"webhooks": configuration["webhooks"]})
            else:
                await self._api.create(kind, configuration)
        self._registered = True
        _log.info("registered the webhooks at %s", self._options.webhook_url)

    async def _update_conversion(self, bundle: str) -> None:
        """Point the conversion of Kueue's CRDs at this operator, or back at Kueue while that runs."""
        is_kueues = bool(self.upstream.owner_of(KUEUE))
        for crd in [each for watch in self._crds for each in watch.objects.values()]:
            patch: Object | None
            if is_kueues:
                patch = crd_conversion.hand_back(crd) if crd_conversion.is_taken_over(crd) else None
            else:
                patch = crd_conversion.take_over(crd, self._options, bundle)
            if patch:
                name = crd["metadata"]["name"]
                await self._api.patch(kinds.CRD, "", name, patch)
                if is_kueues or not crd_conversion.is_taken_over(crd):
                    _log.info("%s the conversion of %s", "gave Kueue back" if is_kueues else "took over", name)

    async def _disown_namespaces(self) -> None:
        """Take the installer's marks of ownership off the namespaces that Shunter shares with others, once."""
        for name in () if self._disowned else SHARED_NAMESPACES:
            if (found := await self._api.get(kinds.NAMESPACE, "", name)) and should_disown(found):
                await self._api.patch(kinds.NAMESPACE, "", name, DISOWN)
        self._disowned = True

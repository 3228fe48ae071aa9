"""What `--shadow` turns off, so that a shadow can take the real picker's flags and config."""

import logging

from epp.base.usage import flag
from epp.core.scheduling.pipeline import Pipeline

from .settings import Settings

log = logging.getLogger(__name__)
_SHARED = {
    "ha_enable_leader_election": "the Lease is the real pickers'",
    "eds_file": "Envoy's hosts are the real picker's to list",
    "emit_endpoint_scores": "a shadow sends Envoy nothing",
    "response_sample_rate": "a shadow observes every response",
    "upload_timeout": "the upload is the real picker's to time",
}


def shadow_settings(settings: Settings) -> Settings:
    """The same, but for those that would reach the real pickers or Envoy."""
    defaults = {name: Settings.model_fields[name].default for name in _SHARED}
    for name, why in _SHARED.items():
        if getattr(settings, name) != defaults[name]:
            log.warning("%s has no effect with --shadow: %s", flag(name), why)
    if settings.secure_serving and not settings.cert_path:
        log.warning(
            "the filter of epp shadow-filter cannot verify a self-signed certificate; "
            "give --cert-path, or --secure-serving=false"
        )
    return settings.model_copy(update=defaults)


def isolate(pipeline: Pipeline) -> None:
    """Cut its link to other replicas, which would count every request twice."""
    if pipeline.link:
        name, pipeline.link = pipeline.link.syncer.name, None
        log.warning("%s has no effect with --shadow: its store is the real pickers'", name)
    if pipeline.flow.queues or pipeline.flow.hold:
        log.warning("with --shadow no request is queued or held: each is decided as it comes")

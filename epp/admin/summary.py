"""A decision in a few sentences: where the request went, why, and what became of it."""

from epp.api import Endpoint
from epp.core.scheduling.decisions import Decision
from epp.core.scheduling.profile import FLOW_CONTROL, HOLDING, ON_TRIAL, ProfileRun
from epp.core.steps import describe_failure

NOTICEABLE = 0.005  # seconds; a shorter wait is not mentioned
_AVOIDED = {
    ON_TRIAL: "the others were on trial",
    FLOW_CONTROL: "the others were full",
    HOLDING: "no other had room for it",
}
_ENDINGS = {
    "failed": "The answer was {status}.",
    "timed out": "It timed out.",
    "cut": "The server cut the response short.",
    "stream error": "The stream held an error.",
    "left": "The client left before the end.",
    "left waiting": "The client left before any output.",
    "incomplete": "The response did not finish, and the proxy does not say who ended it.",
}


def summary(d: Decision, runner_up: Endpoint | None) -> str:
    ending = _ENDINGS.get(d.outcome or "", "").format(status=d.status)
    others = [f"The profile {name} picked {e.name}." for name, e in d.other_picks]
    sentences = [_verdict(d, runner_up), *_failures(d), *others, _hold(d), _failover(d), ending]
    return " ".join(filter(None, sentences))


def _verdict(d: Decision, runner_up: Endpoint | None) -> str:
    waited = _waited(d)
    if d.refusal and not d.refused:
        return "Answered by the picker itself."
    if d.refusal:
        refused = "Would be refused" if d.probe else "Refused"
        return f"{refused} with {d.refusal.status}{waited}: {d.refusal.message}."
    if d.endpoint is None:
        return f"The client left{waited}, before an endpoint was picked."
    sent = f"{'Would be sent' if d.probe else 'Sent'} to {d.endpoint.name}"
    if d.primary and runner_up and not d.primary.trial:
        return f"{sent} rather than {runner_up.name}{waited}. {_contest(d, d.primary, runner_up)}"
    return f"{sent}{waited} {_without_contest(d)}.{_cached(d)}"


def _waited(d: Decision) -> str:
    parts = [f"{d.held_seconds:.2f} s held"] if d.held_for else []
    if (queued := d.waited - d.held_seconds) >= NOTICEABLE:
        parts.append(f"{queued:.2f} s in the queue")
    return f" after {' and '.join(parts)}" if parts else ""


def _without_contest(d: Decision) -> str:
    run = d.primary
    if run is None:
        if d.scheduled:
            return "by the profile handler's choice"
        return "at random, since it had no body"
    if run.trial:
        return "as a trial, to see whether it works"
    narrowed = [name for name, left in run.survivors if len(left) == 1]
    if narrowed and len(d.candidates) > 1:
        return "because " + _AVOIDED.get(narrowed[0], f"the filter {narrowed[0]} left no other")
    return "because it was the only candidate"


def _contest(d: Decision, run: ProfileRun, runner_up: Endpoint) -> str:
    own, other = run.scored.index(run.picked[0]), run.scored.index(runner_up)
    if run.totals[own] == run.totals[other]:
        return f"It was a tie, which the picker broke.{_cached(d)}"
    scores = f"{run.totals[own]:.3g} against {run.totals[other]:.3g}"
    if run.totals[own] < run.totals[other]:
        return f"The picker drew it, though it scored {scores}.{_cached(d)}"
    leads = {name: w * (column[own] - column[other]) for name, w, column in run.columns if column}
    leader = max(leads, key=leads.__getitem__)
    scored = f"It scored {scores}, most of all on {leader}."
    _, reason = run.explainers.get(leader, (None, None))
    if reason is None:
        return scored + _cached(d)
    try:
        said = str(reason(own, other))
    except Exception as error:
        return f"{scored} That scorer failed to give its reason: {describe_failure(error)}."
    return said if len(leads) == 1 else f"{scored} {said}"


def _failures(d: Decision) -> list[str]:
    failed = (name for run in d.runs for name, _, column in run.columns if column is None)
    return [f"The scorer {name} failed, so it had no say." for name in dict.fromkeys(failed)]


def _cached(d: Decision) -> str:
    if not d.matched_tokens:
        return ""
    return f" It was thought to have {d.matched_tokens / d.prompt_tokens:.0%} of the prompt cached."


def _hold(d: Decision) -> str:
    end = ", until its hold ended without any" if d.hold_ran_out else ""
    return f"It waited for {d.held_for}{end}." if d.held_for else ""


def _failover(d: Decision) -> str:
    if not d.passed_over:
        return ""
    tried = ", ".join(e.name for e in d.passed_over)
    return f"Envoy tried {tried} in vain, and failed over to {d.server_name}."

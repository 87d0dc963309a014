"""Words for a launch that the card would refuse."""

from flopsmith.protocol.failures import Failure, FailureCode
from flopsmith.protocol.machine import Card
from flopsmith.worker.triton_api.offline import AMD_OPTIONS, Refusal, exhausted_resource

_REMEDIES = {
    "shared memory": "Use smaller tiles or a lower num_stages.",
    "threads": "Lower num_warps.",
}


def misfit(refusal: Refusal, card: Card) -> Failure | None:
    """None if the card is not the cause."""
    where = f"{card.name} ({card.target})"
    if exhausted := exhausted_resource(refusal.error):
        resource, needed, limit = exhausted
        remedy = _REMEDIES.get(resource, "Put the long dimension on axis 0.")
        if resource == "shared memory":
            resource = "bytes of shared memory" + (" (LDS)" if card.vendor == "amd" else "")
        message = f"needs {needed} {resource}, and the limit on {where} is {limit}. {remedy}"
    elif option := _foreign_option(refusal.error):
        message = f"is launched with {option}, an AMD option that {where} refuses. Leave it out."
    else:
        return None
    code: FailureCode = "does_not_fit" if exhausted else "compile"
    return Failure.of(code, f"{refusal.kernel} {message}", refusal.line)


def _foreign_option(error: Exception) -> str | None:
    if not isinstance(error, KeyError) or "unrecognised" not in str(error):
        return None
    return next((option for option in AMD_OPTIONS if option in str(error)), None)

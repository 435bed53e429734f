"""Recognises the errors that only show that another rank went away or never came."""

LOST = "lost"
TIMEOUT = "timeout"

# Both a source and a phrase must match: a dataset download can lose its connection too.
_SOURCES = (
    *("gloo", "nccl", "c10d", "tcpstore", "pair closure"),
    *("distnetworkerror", "diststoreerror", "distbackenderror"),
)
_PHRASES = {
    LOST: (
        "closed by peer",
        "reset by peer",
        "connection reset",
        "connection refused",
        "connection was likely closed",
        "broken pipe",
        "socket closed",
        "socket unexpectedly closed",
        "pair closure",
        "read error",
        "failed to recv",
        "remote process exited",
        "ncclremoteerror",
        "communicator was aborted",
    ),
    TIMEOUT: ("timed out", "wait timeout", "socket timeout", "connect timeout", "operation timeout"),
}
_MONITORED_BARRIER = "failed to pass monitoredbarrier"


def symptom_of(text: str) -> str:
    """LOST, TIMEOUT or nothing, for an error's type and message or for a native abort's words."""
    text = text.lower()
    if any(source in text for source in _SOURCES):
        for symptom, phrases in _PHRASES.items():
            if any(phrase in text for phrase in phrases):
                return symptom
    return TIMEOUT if _MONITORED_BARRIER in text else ""


def quoted_symptom(text: str) -> str:
    """Finds a symptom in a program's own error or exit only if that repeats gloo's very words."""
    return symptom_of(text) if "gloo/transport/" in text else ""


def is_about_a_connection(text: str) -> bool:
    """Whether it tells of a connection. That counts only once a peer is known to have died."""
    text = text.lower()
    return text.startswith(("connection", "eoferror")) or any(phrase in text for phrase in _PHRASES[LOST])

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
        "closed by remote peer",
        "software caused connection abort",
        "ibv_wc_retry_exc_err",
        "exceeded error retry count",
        "net/ofi request",
    ),
    TIMEOUT: ("timed out", "wait timeout", "socket timeout", "connect timeout", "operation timeout"),
}
# These need no source. The second is how NCCL's monitor ends a rank, after any rank's time-out.
_GIVING_UP = ("failed to pass monitoredbarrier", "terminating the process after attempting to dump")
_ABORTED = "communicator was aborted"  # after a time-out too, which the text then quotes
_GPU_ERRORS = ("cuda error", "cuda driver error", "cuda failure", "hip error")


def symptom_of(text: str) -> str:
    """LOST, TIMEOUT or nothing, for an error's type and message or for a native abort's words."""
    text = text.lower()
    if is_a_gpu_error(text):
        return ""
    if any(source in text for source in _SOURCES):
        for symptom, phrases in _PHRASES.items():
            if any(phrase in text for phrase in phrases):
                return symptom
        if _ABORTED in text:
            return LOST
    return TIMEOUT if any(phrase in text for phrase in _GIVING_UP) else ""


def is_a_gpu_error(text: str) -> bool:
    """Whether it tells of the rank's own GPU, even if NCCL met that, and even if a kernel "timed out"."""
    text = text.lower()
    return any(phrase in text for phrase in _GPU_ERRORS)


def quoted_symptom(text: str) -> str:
    """Finds a symptom in a program's own error or exit only if that repeats gloo's very words."""
    return symptom_of(text) if "gloo/transport/" in text else ""


def is_about_a_connection(text: str) -> bool:
    """Whether it tells of a connection. That counts only once a peer is known to have died."""
    text = text.lower()
    return text.startswith(("connection", "eoferror")) or any(phrase in text for phrase in _PHRASES[LOST])

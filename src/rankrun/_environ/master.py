"""Tells every rank where rank 0 listens, through the MPI launcher that gave them no master address."""

import itertools
from collections.abc import Mapping

from rankrun._base.errors import UsageError
from rankrun._environ import pmi
from rankrun._environ.placement import Placement

# Written in hexadecimal, it fits Hydra's limit of 1024 bytes for a whole request.
MAX_OFFER_BYTES = 256

_HOW_TO_PASS = {
    "openmpi": "mpirun -x MASTER_ADDR=HOST -x MASTER_PORT=29500 ...",
    "mpich": "mpirun -genv MASTER_ADDR HOST -genv MASTER_PORT 29500 ...",
}
# A launcher's store never forgets a key, so each exchange has its own.
_rounds = itertools.count()


def offer_of(*words: object) -> str:
    """Joins as many of the words as fit."""
    text = " ".join(map(str, words))
    return text if len(text) <= MAX_OFFER_BYTES else text[: MAX_OFFER_BYTES + 1].rpartition(" ")[0]


def exchange(placement: Placement, env: Mapping[str, str], offer: str | None, timeout: float) -> str:
    """Returns rank 0's `offer` on every rank. All ranks must call this, and the others' offers are ignored.

    MPI may be started before or after it. Raises TimeoutError when a rank does not come, and UsageError
    when the launcher has no way to carry the offer.
    """
    if placement.rank != 0:
        offer = None
    elif not offer or len(offer.encode()) > MAX_OFFER_BYTES:
        raise ValueError(f"rank 0 must offer from 1 to {MAX_OFFER_BYTES} bytes")
    elif placement.world_size == 1:
        return offer
    key, value = f"rankrun-{next(_rounds)}", offer.encode().hex() if offer else None
    # Variables of an outer launcher are inherited, but its store belongs to other ranks.
    rank, launcher = str(placement.rank), placement.launcher
    try:
        if launcher in ("mpich", "mvapich", "pmi", "slurm", "flux") and env.get("PMI_RANK") == rank:
            value = pmi.share(env, key, value, timeout)
        elif (
            launcher in ("openmpi", "pmix", "slurm", "pals", "jsrun", "flux") and env.get("PMIX_RANK") == rank
        ):
            from rankrun._environ import pmix  # It loads ctypes.

            value = pmix.share(key, value, timeout)
        else:
            raise ConnectionError("it offers neither PMI nor PMIx")
    except TimeoutError:
        raise TimeoutError(
            f"rank {rank} waited {timeout:g} s for all {placement.world_size} ranks to agree on the master "
            "address. Check that every rank gets this far, and that none failed before."
        ) from None
    except OSError as error:
        example = _HOW_TO_PASS.get(launcher or "", "export MASTER_ADDR=HOST MASTER_PORT=29500")
        raise UsageError(
            f"The launcher ({launcher}) gave no master address, and rank 0 cannot send one through it: "
            f"{error}. Set MASTER_ADDR to the host of rank 0 and MASTER_PORT to a free port there, for "
            f"every rank: {example}"
        ) from None
    return bytes.fromhex(value).decode()

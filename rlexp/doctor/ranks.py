"""Checks the ranks' environments, their tied embeddings, and their copies of each weight."""

from rlexp.doctor.check import Check
from rlexp.doctor.worker import InspectedWorker
from rlexp.runtime.clients import Clients


def check_environment(clients: Clients[InspectedWorker], dtype: str) -> Check:
    ranks = clients.workers.run(lambda worker: worker.environment())
    faults = []
    for name in dict.fromkeys(name for rank in ranks for name in rank):
        values = [rank.get(name, "unset") for rank in ranks]
        if other := next((i for i, value in enumerate(values) if value != values[0]), None):
            faults.append(f"{name} is {values[0]} on rank 0, but {values[other]} on rank {other}.")
    if dtype == "float32" and any(rank["TF32"] == "True" for rank in ranks):
        faults.append("TF32 is on, so a GPU's float32 products keep only 10 bits.")
    return Check("the ranks' environment", "faults", len(faults), 0, " ".join(faults))


def check_tie(clients: Clients[InspectedWorker], when: str) -> Check:
    """Checks the head's tie. `check_replicas` compares its copies on different pipeline stages."""
    tied = clients.tying.tied
    ties = clients.workers.run(lambda worker: worker.ties())
    wrong = sum(found != tied for found in ties)
    cause = (
        "The tie is lost: head and embedding are two parameters, so they train apart."
        if tied
        else "Head and embedding are one parameter, and should be two."
    )
    return Check(f"head {'tied' if tied else 'untied'} {when}", "ranks wrong", wrong, 0, cause)


def check_replicas(clients: Clients[InspectedWorker]) -> Check:
    gaps = clients.workers.run(lambda worker: worker.replica_gaps())
    name = next((name for name, gap in gaps.items() if gap != 0), "")
    cause = (
        f"The copies of {name} have drifted apart. Each rank's gradient for it is only a part, "
        "and the sum over ranks is missing."
    )
    return Check("replicas after an update", "gap", gaps.get(name, 0), 0, cause)


def check_base(clients: Clients[InspectedWorker]) -> Check:
    changed = clients.workers.run(lambda worker: worker.changed_frozen_weights())
    cause = f"{', '.join(changed[:3])} changed, and only the adapter may."
    return Check("frozen base after an update", "weights changed", len(changed), 0, cause)

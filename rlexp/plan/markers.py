"""Refuses to teach an adapter a chat marker that its frozen head cannot tell from other tokens."""

from rlexp.errors import UsageError
from rlexp.modeling.loading import skeleton
from rlexp.modeling.source import fetch_weights
from rlexp.modeling.stored import StoredWeights
from rlexp.modeling.tying import end_names
from rlexp.plan.planner import Plan

_ALIKE = 0.05  # the distance between two untrained rows, as a share of a usual row's length
_ROWS_READ = 1000  # of the dataset, and of the head's ordinary tokens


def check_markers_are_learnable(plan: Plan) -> None:
    """Refuses replies with a marker whose row in the frozen head is untrained.

    A base model's unused tokens have all but equal rows, and so equal probabilities for good.
    """
    policy = plan.policy
    if not policy.spec.adapter or plan.config.algorithm.needs.generator:
        return
    tokenizer, taught = policy.source.tokenizer, set[int]()
    for example in (
        each for row in plan.dataset.train[:_ROWS_READ] for each in getattr(row, "examples", ())
    ):
        for reply in example.continuations:
            taught.update(token for token, on in zip(reply.ids, reply.mask, strict=True) if on)
    added = sorted(tokenizer.get_added_vocab().values())
    if not (markers := sorted(taught.intersection(added))):
        return
    module = skeleton(policy.spec, policy.source.config)
    stored = StoredWeights(fetch_weights(policy.source.name, policy.source.revision), module)
    embedding, head = end_names(module)
    is_own = head in stored.origins and not policy.spec.tie_word_embeddings
    rows = stored.read(head if is_own or embedding not in stored.origins else embedding)
    added = [token for token in added if token < len(rows)]
    usual = rows[:: max(len(rows) // _ROWS_READ, 1)].float().norm(dim=1).median()
    for marker in markers:
        distances = (rows[added].float() - rows[marker].float()).norm(dim=1)
        if (alike := int((distances < _ALIKE * usual).sum())) > 1:
            raise UsageError(
                f"The replies hold {tokenizer.convert_ids_to_tokens(marker)}, whose row in the "
                f"head of {policy.source.name} was never trained: it is the same for {alike} "
                "tokens. LoRA leaves the head as it is, so the model could never learn to write "
                "it. Use the instruction-tuned model or adapter=none, or give a "
                "model.chat_template that ends a turn with the end-of-text token."
            )

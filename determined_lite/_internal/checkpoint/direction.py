"""What a metric's name says about its direction. Everything that ranks by a metric asks here."""

import re
from collections.abc import Sequence

_SMALLER = re.compile(
    r"(?!gloss)\w*loss(es)?|err|errors?|perplexity|ppl|nll|xent|r?mse|mae|mape|[wc]er|bp[bc]"
)
_LARGER = re.compile(
    r"acc|\w*accuracy|f|f?score|\w*auc|auroc|auprc|\w*bleu|chrf|rouge\w*|meteor|precision|recall|m?iou|dice"
    r"|m?ap|mrr|ndcg|em|match|pass|rewards?|returns?|success|win|psnr|ssim|mcc|kappa|corr|correlation"
    r"|pearsonr?|spearmanr?|likelihood|throughput"
)
# With one of these, the name may mean the opposite of its other words, as in neg_log_loss.
_REVERSING = re.compile(r"neg|negated|negative|minus|inv|inverse|reduction|improvement|gain|drop|free")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def plain_direction(metric: str) -> bool | None:
    """Return True for a name that is plainly a loss, False for a score, and None if it does not say."""
    words = [word.lower() for word in _WORD.findall(metric)]
    if any(map(_REVERSING.fullmatch, words)):
        return None
    said = [
        True if _SMALLER.fullmatch(word) else False if _LARGER.fullmatch(word) else None for word in words
    ]
    if True in said and False in said:
        return said[-1]  # The last word says what it is, as in reward_loss.
    return next((direction for direction in said if direction is not None), None)


def evident_metric(known: Sequence[str]) -> str | None:
    """The metric that ranks a run which names none: its only one, or its only loss."""
    losses = [name for name in known if plain_direction(name)]
    only = known if len(known) == 1 else [name for name in losses if "loss" in name.lower()] or losses
    return only[0] if len(only) == 1 else None


def smaller_is_better(metric: str, given: bool | None, way_out: str) -> bool:
    """Return the direction that the user gave. Without one, only a plain loss is accepted.

    A wrong guess would delete the best checkpoint. `way_out` says how to give the direction.
    """
    if given is None and not plain_direction(metric):
        raise ValueError(
            f"The metric {metric!r} is not plainly a loss, so its direction is needed to tell which "
            f"checkpoints are best. {way_out}"
        )
    return given is None or bool(given)

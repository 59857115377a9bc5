"""Functions of attention's scores, on either side of the bound in `training/logit_bounds.py`.

Within that bound, a row saves the sum of its maximum and the log of its sum. Beside a huge maximum
the log would be lost. That shows in a row whose logits are all one huge number: each weight comes
out as 1 in the backward pass. So most of these fill the places that are not `shown`.
"""

import random

# Each has a function within the bound, and one that is much like it but outside.
NEAR_MISSES = (
    ("(4 * {s}.tanh()).where({shown}, -256)", "(4 * {s}.tanh()).where({shown}, -257)"),
    ("({s} / 256).tanh() * 256", "({s} / 264).tanh() * 264"),
    ("{s}.tanh().where({shown}, -torch.inf)", "{s}.tanh().where({shown}, -1e9)"),
    ("{s}.tanh().masked_fill(~{shown}, 3)", "{s}.tanh().masked_fill(~{shown}, 3e7)"),
    ("torch.where(~{shown}, -9.0, {s}.sigmoid())", "torch.where(~{shown}, -3e38, {s}.sigmoid())"),
    (
        "({s}.tanh() / 64).where({shown}, -1) * 64",
        "({s}.tanh() / 2**24).where({shown}, -1) * 2**24",
    ),
    ("({s}.tanh() / 8).where({shown}, -1) / 0.125", "({s}.tanh() / 1e8).where({shown}, -1) / 1e-8"),
    ("({s}.tanh() / 8).where({shown}, 1) * 8", "({s}.tanh() / 1e8).where({shown}, 1) * -1e8"),
    ("{s}.where({shown}, -1e9).tanh() * 9", "{s}.tanh() * 9 - 1e9 * {s}.new_ones(()) * ~{shown}"),
    (
        "{s}.tanh().where({shown}, torch.scalar_tensor(-99.0, device={s}.device))",
        "{s}.tanh().where({shown}, {s}.new_full((), -1e9))",
    ),
    ("{s}.tanh().float().clone() * 5", "({s}.tanh() * 5).where({shown}, -1e9).float().clone()"),
)


def near_the_bound(rng: random.Random, scores: str, shown: str) -> str:
    return rng.choice(rng.choice(NEAR_MISSES)).format(s=scores, shown=shown)

"""The two heads of networks/heads/critic.py on arrays, with the derivatives of their losses.

A prediction is `[E, K, B]`: logits over `K` atoms, or with `K = 1` the value itself. Kernels overwrite it.
They leave the Q-values in `q`, which is `[E, B]`, and use `work`, which is `[3, B]`.
"""

import math

from numpy import float32, ndarray

from lightning_sac.training.backends.cpu_kernels.compiling import exp, kernel


@kernel
def _value(prediction: ndarray, atoms: ndarray, q: ndarray, work: ndarray) -> None:
    """One critic's `Q = sum p z`. Its logits become `p`; `work` gets their maximum and `1 / sum exp`."""
    bins, size = prediction.shape
    top, total = work[0], work[1]
    for b in range(size):
        top[b], total[b], q[b] = prediction[0, b], 0, prediction[0, b] if bins == 1 else 0
    if bins == 1:
        return
    for k in range(1, bins):
        for b in range(size):
            top[b] = prediction[k, b] if prediction[k, b] > top[b] else top[b]
    for k in range(bins):
        for b in range(size):
            prediction[k, b] = mass = exp(prediction[k, b] - top[b])
            total[b] += mass
    for b in range(size):
        total[b] = float32(1) / total[b]
    for k in range(bins):
        for b in range(size):
            prediction[k, b] = mass = prediction[k, b] * total[b]
            q[b] += mass * atoms[k]


@kernel
def target(
    prediction: ndarray, critics: ndarray, atoms: ndarray, reward: ndarray, bootstrap: ndarray,
    log_prob: ndarray, temperature: float32, q: ndarray, work: ndarray, goal: ndarray,
) -> None:  # fmt: skip
    """Set `goal`, `[K, B]`, as `losses.soft_target` or `losses.categorical_target` would for `critics`."""
    bins, size = goal.shape
    for critic in critics:
        _value(prediction[critic], atoms, q[critic], work)
    goal.fill(0)
    last = float32(bins - 1)
    per_value = last / (atoms[-1] - atoms[0])
    for b in range(size):
        lowest = critics[0]
        for critic in critics:
            lowest = critic if q[critic, b] < q[lowest, b] or math.isnan(q[critic, b]) else lowest
        shift = reward[b] - bootstrap[b] * temperature * log_prob[b]
        if bins == 1:
            goal[0, b] = shift + bootstrap[b] * q[lowest, b]
            continue
        for k in range(bins):
            place = (shift + bootstrap[b] * atoms[k] - atoms[0]) * per_value
            place = float32(0) if place < 0 else last if place > last else place
            below, mass = int(place) if place < last else bins - 2, prediction[lowest, k, b]
            upper = mass * (place - float32(below))
            goal[below, b] += mass - upper
            goal[below + 1, b] += upper


@kernel
def critic_loss(prediction: ndarray, goal: ndarray, atoms: ndarray, q: ndarray, work: ndarray) -> float:
    """The prediction becomes its gradient: `2 (Q - y) / B`, or for logits `(p - goal) / B`."""
    bins, size = goal.shape
    loss, weight = 0.0, float32((2 if bins == 1 else 1) / size)
    for critic in range(len(prediction)):
        own, matched = prediction[critic], float32(0)
        for k in range(bins):
            for b in range(size):
                matched += own[k, b] * goal[k, b]
        _value(own, atoms, q[critic], work)
        for b in range(size):
            loss += (own[0, b] - goal[0, b]) ** 2 if bins == 1 else work[0, b] - math.log(work[1, b])
        loss -= 0.0 if bins == 1 else float(matched)
        for k in range(bins):
            for b in range(size):
                own[k, b] = (own[k, b] - goal[k, b]) * weight
    return loss / size


@kernel
def followed_value(prediction: ndarray, atoms: ndarray, minimum: bool, q: ndarray, work: ndarray) -> float:
    """The batch's mean of the critics' minimum or mean. The prediction becomes minus its gradient.

    For logits, `dQ = p (z - Q)`. Critics that tie for the minimum share its gradient, as in `torch.amin`.
    """
    critics, bins, size = prediction.shape
    for critic in range(critics):
        _value(prediction[critic], atoms, q[critic], work)
    lowest, ties, weight, value = work[0], work[1], work[2], 0.0
    for b in range(size):
        lowest[b], ties[b] = q[0, b], 0
        for critic in range(critics):
            lowest[b] = min(lowest[b], q[critic, b])
        for critic in range(critics):
            ties[b] += not minimum or q[critic, b] == lowest[b]
    for critic in range(critics):
        for b in range(size):
            weight[b] = (not minimum or q[critic, b] == lowest[b]) / (ties[b] * -size)
            value -= weight[b] * q[critic, b]
        for k in range(bins):
            for b in range(size):
                slope = float32(1) if bins == 1 else prediction[critic, k, b] * (atoms[k] - q[critic, b])
                prediction[critic, k, b] = weight[b] * slope
    return value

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
def soft_target(
    prediction: ndarray, critics: ndarray, atoms: ndarray, reward: ndarray, bootstrap: ndarray,
    log_prob: ndarray, temperature: float32, q: ndarray, work: ndarray, target: ndarray,
) -> None:  # fmt: skip
    """Set `target`, `[K, B]`, as `losses.soft_target` or `losses.categorical_target` would for `critics`."""
    bins, size = target.shape
    for critic in range(len(prediction)):
        if critic in critics:  # It may be named twice, and its logits become probabilities in place.
            _value(prediction[critic], atoms, q[critic], work)
    target.fill(0)
    last = float32(bins - 1)
    per_value = last / (atoms[-1] - atoms[0])
    for b in range(size):
        lowest = critics[0]
        for critic in critics:
            lowest = critic if q[critic, b] < q[lowest, b] or math.isnan(q[critic, b]) else lowest
        shift = reward[b] - bootstrap[b] * temperature * log_prob[b]
        if bins == 1:
            target[0, b] = shift + bootstrap[b] * q[lowest, b]
            continue
        for k in range(bins):
            position = (shift + bootstrap[b] * atoms[k] - atoms[0]) * per_value
            position = float32(0) if position < 0 else last if position > last else position
            below, mass = int(position) if position < last else bins - 2, prediction[lowest, k, b]
            upper = mass * (position - float32(below))
            target[below, b] += mass - upper
            target[below + 1, b] += upper


@kernel
def critic_loss(
    prediction: ndarray, target: ndarray, weights: ndarray, atoms: ndarray, q: ndarray, work: ndarray
) -> float:
    """The prediction becomes its gradient: `2 w (Q - y) / B`, or for logits `w (p - target) / B`."""
    bins, size = target.shape
    loss, share = 0.0, work[2]
    for b in range(size):
        share[b] = weights[b] * float32((2 if bins == 1 else 1) / size)
    for critic in range(len(prediction)):
        output, matched = prediction[critic], float32(0)
        for k in range(bins):
            for b in range(size):
                matched += weights[b] * output[k, b] * target[k, b]
        _value(output, atoms, q[critic], work)
        for b in range(size):
            error = (output[0, b] - target[0, b]) ** 2 if bins == 1 else work[0, b] - math.log(work[1, b])
            loss += weights[b] * error
        loss -= 0.0 if bins == 1 else float(matched)
        for k in range(bins):
            for b in range(size):
                output[k, b] = (output[k, b] - target[k, b]) * share[b]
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

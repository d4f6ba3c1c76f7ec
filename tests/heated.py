"""A heated room with dead time under PI control, whose true behaviour the tests know."""

import numpy as np
import pandas as pd

LAG, GAIN, DEAD_TIME, KP, KI = 20, 0.2, 2, 6.0, 0.4


def reward(log):
    return -((log["next_temp"] - log["setpoint"]) ** 2)


def too_hot(log):
    return log["next_temp"] > 22.5


READ = {"keys": ["temp", "setpoint", "outside"], "action": "valve", "reward": reward}


def room_logs(steps=3000, changes=True, signal=0.0, seed=0):
    rng, rows = np.random.default_rng(seed), []
    temp, setpoint, outside, integral, sign, queue = 21.0, 21.0, 11.0, 50.0, 1, [50.0] * DEAD_TIME
    for step in range(steps):
        if changes and step % 70 == 69:
            setpoint = round(rng.uniform(19, 23), 1)
        sign = rng.choice([-1, 1]) if step % 20 == 0 else sign
        reading = round(temp + rng.normal(0, 0.02), 3)
        integral += KI * (setpoint - reading)
        queue.append(round(integral + KP * (setpoint - reading) + signal * sign, 3))
        rows.append([reading, setpoint, round(outside, 3), queue[-1]])
        temp += (outside + GAIN * queue.pop(0) - temp) / LAG + rng.normal(0, 0.005)
        outside += (11 - outside) / 200 + rng.normal(0, 0.1)
    table = pd.DataFrame(rows, columns=[*READ["keys"], "valve"])
    return table.assign(time=pd.date_range("2026-01-05", periods=steps, freq="min"))

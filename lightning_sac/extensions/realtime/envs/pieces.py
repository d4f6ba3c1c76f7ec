"""The former names of `packets.py`."""

from lightning_sac.extensions.realtime.envs.packets import *  # noqa: F403
from lightning_sac.extensions.realtime.envs.packets import check_packet, make_packet

check_piece, make_piece = check_packet, make_packet

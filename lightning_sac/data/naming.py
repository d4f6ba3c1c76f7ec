"""Columns go by their names, so that the same ones in another order mean the same."""

from lightning_sac.data.episodes import EpisodeTable

in_order_of = EpisodeTable.in_order_of

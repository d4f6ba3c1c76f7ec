"""Columns go by their names, so that the same ones in another order mean the same."""

from dataclasses import replace

from lightning_sac.core.spec import ACTION_KEY, places_of
from lightning_sac.data.episodes import EpisodeTable


def in_order_of(recording: EpisodeTable, names: dict[str, list[str]]) -> EpisodeTable:
    """With the values of each key, and of the action, in the order of `names` if they have those names."""
    arrays, metadata = recording.observations | {ACTION_KEY: recording.actions}, recording.metadata
    for key, wanted in names.items():
        places = places_of(wanted, metadata.names.get(key, []))
        if places is None or places == sorted(places):
            continue
        arrays[key] = arrays[key].reshape(-1, len(places))[:, places].reshape(arrays[key].shape)
        metadata = replace(metadata, names=metadata.names | {key: wanted})
        if key == ACTION_KEY:
            low, high, discrete = metadata.action_low, metadata.action_high, metadata.discrete_actions
            metadata = replace(
                metadata,
                action_low=low and [low[place] for place in places],
                action_high=high and [high[place] for place in places],
                discrete_actions=discrete and sorted(map(places.index, discrete)),
            )
    observations = {key: arrays[key] for key in recording.observations}
    return replace(recording, observations=observations, actions=arrays[ACTION_KEY], metadata=metadata)

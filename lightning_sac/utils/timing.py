from lightning_sac.utils.profiling import Timer as Timer

"""Trained models as files: checkpoints, safetensors folders, the Hub, ONNX and `torch.export`."""

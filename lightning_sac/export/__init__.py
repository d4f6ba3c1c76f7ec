"""Trained models as files that stand alone: safetensors folders, the Hub, ONNX and `torch.export`."""

"""The names of the files in a run's folder."""

BEST, LAST = "best.safetensors", "last.safetensors"
SETTINGS, SPLIT = "settings.yaml", "split.json"
ONNX_FILE, ENGINE_FILE = "model.onnx", "model.engine"
ALL = (BEST, LAST, SETTINGS, SPLIT, ONNX_FILE, ENGINE_FILE, "metrics.csv", "plots", "tensorboard")

"""The names of the files in a run's folder."""

BEST = "best.safetensors"
LAST = "last.safetensors"
SETTINGS = "settings.yaml"
SPLIT = "split.json"
ONNX_FILE = "model.onnx"
ENGINE_FILE = "model.engine"
ALL = (
    BEST,
    LAST,
    SETTINGS,
    SPLIT,
    ONNX_FILE,
    ENGINE_FILE,
    f"{ENGINE_FILE}.json",
    "metrics.csv",
    "plots",
    "tensorboard",
)

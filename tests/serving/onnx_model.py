"""A model for the server's Python backend, which runs model.onnx where ONNX Runtime's backend would.

It runs in the server's own Python. Which requests share a call is the server's choice alone.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as backend


class TritonPythonModel:
    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        self.inputs, self.outputs = ([tensor["name"] for tensor in config[side]] for side in ("input", "output"))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(Path(__file__).with_name("model.onnx"), options)

    def execute(self, requests):
        sent = {name: [backend.get_input_tensor_by_name(x, name).as_numpy() for x in requests] for name in self.inputs}
        # Concatenation fails if the server has put two sizes in one batch.
        results = self.session.run(self.outputs, {name: np.concatenate(parts) for name, parts in sent.items()})
        ends = np.cumsum([len(part) for part in sent[self.inputs[0]]])
        shares = zip(*(np.split(result, ends[:-1]) for result in results), strict=True)
        return [backend.InferenceResponse(list(map(backend.Tensor, self.outputs, share))) for share in shares]

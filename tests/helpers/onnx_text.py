"""ONNX models from text, and their values as imported, as served and in ONNX Runtime."""

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper
from support import run_onnx

import icosa
from icosa.frontend.source import open_source
from icosa.ir.graph import evaluate


class TextModel:
    """`TextModel(folder, "y = Relu(x)", {"x": array})`. The output is `y`, and keyword arguments are weights."""

    def __init__(self, folder, body, feeds, opset=21, **weights):
        imports = f'"": {opset}, "com.microsoft": 1'
        model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g () => (y) {{ {body} }}")
        for name, x in feeds.items():
            kind = helper.np_dtype_to_tensor_dtype(x.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, kind, x.shape))
        model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
        self.path, self.feeds = folder / "m.onnx", feeds
        onnx.save(model, self.path)

    def expected(self):
        return run_onnx(self.path, self.feeds)["y"]

    def imported(self):
        """The value of the float IR."""
        program = open_source(self.path).read().program
        given = {x: self.feeds[x.name].astype(np.float32 if x.dtype == "f32" else np.int64) for x in program.inputs}
        values = evaluate(program.nodes, {x: array[None] for x, array in given.items()})
        return values[program.outputs["y"]][0]

    def compile(self):
        icosa.compile(self.path, self.path.with_suffix(".icosa"), policy="integer")
        return self.path.with_suffix(".icosa")

    def served(self):
        """The value of the served program, for one step."""
        return icosa.load(self.compile(), "reference").run({name: x[None] for name, x in self.feeds.items()})["y"][0]

    def refusals(self):
        return " ".join(finding.message for finding in icosa.lint(self.path, policy="integer").findings)

"""What to tell a user whose model is in a form that icosa does not read."""

from pathlib import Path

_TF2ONNX = "convert it with `python -m tf2onnx.convert {} --output model.onnx`"
_KERAS = "a Keras", "convert it with `keras.models.load_model(path).export('model.onnx', format='onnx')`"
_PICKLE = "a pickled", "if it is scikit-learn's, convert it to ONNX with `skl2onnx.to_onnx(model, x[:1])`"
_WEIGHTS = "the weights of a", "give --factory module:function, which builds that model, or export it to ONNX"
_BY_SUFFIX = {
    ".tflite": ("a TensorFlow Lite", _TF2ONNX.format("--tflite FILE")),
    ".pb": ("a TensorFlow", _TF2ONNX.format("--graphdef FILE --inputs NAME:0 --outputs NAME:0")),
    ".ort": ("an ONNX Runtime", "give the .onnx file that it was made from"),
    ".gguf": ("a GGUF", "give the Hugging Face folder that it was made from, or hf:NAME"),
    **dict.fromkeys((".keras", ".h5", ".hdf5"), _KERAS),
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), _PICKLE),
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".bin", ".safetensors"), _WEIGHTS),
}
_SAVED_MODEL = "a TensorFlow", _TF2ONNX.format("--saved-model FOLDER")
_SIGNATURES = {".tflite": (4, b"TFL3"), ".ort": (4, b"ORTM"), ".gguf": (0, b"GGUF"), ".h5": (0, b"\x89HDF")}


def _true_suffix(path: Path) -> str:
    """The suffix that the file's first bytes show, or else its own."""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(8)
        for suffix, (offset, signature) in _SIGNATURES.items():
            if start.startswith(signature, offset):
                return suffix
    return path.suffix.lower()


def advice(path: Path) -> str | None:
    """Says what the file or folder is and how to convert it, if it is of a known kind."""
    is_saved_model = path.name == "saved_model.pb" or (path / "saved_model.pb").exists()
    known = _SAVED_MODEL if is_saved_model else _BY_SUFFIX.get(_true_suffix(path))
    return f"{path} holds {known[0]} model: {known[1]}" if known else None

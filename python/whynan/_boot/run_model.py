"""The program that `whynan run model.onnx` watches."""

import importlib.util
import sys

if __name__ == "__main__":
    if importlib.util.find_spec("onnxruntime") is None:
        print(f"whynan: {sys.argv[1]}: running a model needs `pip install onnxruntime`", file=sys.stderr)
        sys.exit(2)
    # First, so that the adapter is attached before any part of it is imported.
    importlib.import_module("onnxruntime")
    from whynan._onnxruntime.command import main

    sys.exit(main())

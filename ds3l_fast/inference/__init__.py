"""Running a saved model on new images, with torch or ONNX Runtime, and exporting it."""

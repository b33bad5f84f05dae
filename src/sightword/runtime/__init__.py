"""Infrastructure for all packages: errors, threads, files, caches, progress and ONNX Runtime."""

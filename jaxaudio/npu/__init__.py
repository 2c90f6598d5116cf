"""The flow estimator on a Rockchip NPU: compiling a ladder of engines, and running steps on it."""

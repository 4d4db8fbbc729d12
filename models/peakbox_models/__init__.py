"""The detectors in PyTorch: one module or package per family, built on shared components."""

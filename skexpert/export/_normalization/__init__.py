"""The normalization of ``_core/intensity`` as ONNX operators.

Each module translates the module of the same name there, step by step and with its constants, so a
change there needs the same change here. Images are channels first, and statistics are float64.
"""

"""Keeping torch from loading Triton into a process in which that would crash."""

import ctypes
import sys


def block_conflicting_triton() -> None:
    """Make ``import triton`` raise ImportError if another LLVM's symbols are loaded globally.

    Mesa's OpenGL drivers load one. Triton's library then binds to it rather than to its own copy,
    and segfaults while it is initialized. timm imports Triton through torch, which works without.
    """
    if sys.platform == "linux" and hasattr(ctypes.CDLL(None), "LLVMContextCreate"):
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]

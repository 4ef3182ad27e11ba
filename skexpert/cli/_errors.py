"""The library's errors, with command-line options in place of Python parameters."""

from .._core.exceptions import ChannelNameError
from .._core.label_checks import (
    InstanceLabelsError,
    PartialAnnotationError,
    ZeroBackgroundScribblesError,
)
from .._core.object_ids import BinaryMaskError
from ..io import Parameter, SampleSelectionError

_ZERO_IS_A_CLASS = "If 0 is a class everywhere, add --unlabeled none."


def format_error(error: Exception) -> str:
    """Return the message of ``error``, with the remedy that applies on the command line."""
    match error:
        case SampleSelectionError():
            return error.format_message(_format_option)
        case ChannelNameError():
            return f"{error.cause} Rename the channels with --channel-names, in their stored order."
        case InstanceLabelsError():
            return (
                f"{error.cause} To separate objects, add --instances. Otherwise give masks with "
                "one value per class, such as 1 for all objects. If the values are classes, add "
                "--unlabeled none."
            )
        case BinaryMaskError():
            return (
                f"{error.cause} For a predicted mask, add --objects. True labels need ids or "
                "annotation files."
            )
        case ZeroBackgroundScribblesError(class_count=1):
            return (
                f"{error.cause} Add background strokes of another value, and give the files as "
                f"--scribbles. {_ZERO_IS_A_CLASS}"
            )
        case ZeroBackgroundScribblesError():
            return f"{error.cause} Give the files as --scribbles. {_ZERO_IS_A_CLASS}"
        case PartialAnnotationError():
            return (
                f"{error.cause} Select the annotated sections with --sections or time points with "
                "--time, omit the images that are not annotated, or give those pixels another "
                f"value and name it with --unlabeled. {_ZERO_IS_A_CLASS}"
            )
    return str(error)


def _format_option(parameter: Parameter) -> str:
    return "--2d" if parameter.name == "planar" else f"--{parameter.name.replace('_', '-')}"

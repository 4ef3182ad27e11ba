"""Warnings and errors of plaque detection."""


class TooFewPlaquesWarning(UserWarning):
    """Too few objects are significant to tune a threshold on, as in a control animal.

    Parameters
    ----------
    message : str
        The text of the warning.
    object_count : int, default=0
        The number of high-confidence objects.
    """

    def __init__(self, message: str, object_count: int = 0) -> None:
        super().__init__(message)
        self.object_count = object_count

"""Qt controls that several panels use."""

from collections.abc import Callable, Mapping

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QBoxLayout, QComboBox, QFileDialog, QHBoxLayout, QPushButton, QWidget


def make_combo_box() -> QComboBox:
    """Return a combo box that a long name does not widen."""
    combo = QComboBox()
    combo.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    return combo


def add_button_row(
    layout: QBoxLayout, actions: Mapping[str, Callable[[], None]]
) -> dict[str, QPushButton]:
    """Add a row with a button for each of ``actions``, and return the buttons by their text."""
    layout.addLayout(row := QHBoxLayout())
    buttons = {text: QPushButton(text) for text in actions}
    for text, button in buttons.items():
        button.clicked.connect(actions[text])
        row.addWidget(button)
    return buttons


def open_file_dialog(
    parent: QWidget,
    title: str,
    name_filter: str,
    on_selected: Callable[[str], None],
    save_suffix: str | None = None,
) -> None:
    """Ask for a file to read or, given a default ``save_suffix``, to write. It does not block."""
    dialog = QFileDialog(parent, title, filter=f"{name_filter};;All files (*)")
    if save_suffix:
        dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
        dialog.setDefaultSuffix(save_suffix)  # The dialog asks before replacing the completed name.
    dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    dialog.fileSelected.connect(on_selected)
    dialog.open()

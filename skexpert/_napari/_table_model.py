"""A Qt model of a DataFrame, which formats only the visible cells."""

from typing import Any, override

import numpy as np
import pandas as pd
from qtpy.QtCore import QAbstractTableModel, QModelIndex, QObject, Qt

_NO_PARENT = QModelIndex()
_SIGNIFICANT_DIGIT_COUNT = 6


class TableModel(QAbstractTableModel):
    """A sortable view of a table, which is never modified."""

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.set_table(pd.DataFrame())

    def set_table(self, table: pd.DataFrame) -> None:
        """Show ``table``, in its own order."""
        self.beginResetModel()
        self._names = list(table.columns)
        self._columns = [table[name].to_numpy() for name in self._names]
        self._order = np.arange(len(table))
        self.endResetModel()

    def get_table_row(self, view_row: int) -> int:
        """Return the row of the table that is shown at ``view_row``."""
        return int(self._order[view_row])

    def find_view_row(self, table_row: int) -> int:
        """Return the position at which a row of the table is shown."""
        return int(np.argmax(self._order == table_row))

    @override
    def rowCount(self, parent: Any = _NO_PARENT) -> int:
        return 0 if parent.isValid() else len(self._order)

    @override
    def columnCount(self, parent: Any = _NO_PARENT) -> int:
        return 0 if parent.isValid() else len(self._columns)

    @override
    def data(self, index: Any, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        if role == Qt.ItemDataRole.TextAlignmentRole:
            return Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
        if role != Qt.ItemDataRole.DisplayRole:
            return None
        value = self._columns[index.column()][self._order[index.row()]]
        is_float = isinstance(value, np.floating)
        return f"{value:.{_SIGNIFICANT_DIGIT_COUNT}g}" if is_float else str(value)

    @override
    def headerData(
        self, section: int, orientation: Qt.Orientation, role: int = Qt.ItemDataRole.DisplayRole
    ) -> str | None:
        is_name = role == Qt.ItemDataRole.DisplayRole and orientation == Qt.Orientation.Horizontal
        return self._names[section] if is_name else None

    @override
    def sort(self, column: int, order: Qt.SortOrder = Qt.SortOrder.AscendingOrder) -> None:
        """Sort the rows by ``column``. The selection follows its row."""
        if not 0 <= column < len(self._columns):
            return
        self.layoutAboutToBeChanged.emit()
        indices = self.persistentIndexList()
        table_rows = [self.get_table_row(index.row()) for index in indices]
        self._order = np.argsort(self._columns[column], kind="stable")
        if order == Qt.SortOrder.DescendingOrder:
            self._order = self._order[::-1]
        for index, table_row in zip(indices, table_rows, strict=True):
            new_index = self.index(self.find_view_row(table_row), index.column())
            self.changePersistentIndex(index, new_index)
        self.layoutChanged.emit()

"""The three geometries of a NIfTI header (sform, qform and pixdim), which may disagree.

nibabel positions a volume by its sform. ITK takes the spacing from pixdim, and the directions and
origin from either form. A result overlays its input in both only if it repeats all three.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .._core.geometry import check_affine

#: The relative difference up to which two voxel sizes are equal.
_SIZE_TOLERANCE = 1e-3
#: The difference, in voxels, up to which two grids are equal.
_GRID_TOLERANCE = 1e-3
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)


@dataclass(frozen=True, eq=False)
class NiftiGeometry:
    """The geometry of a header that has a qform or an sform. Matrices map (x, y, z) indices.

    Attributes
    ----------
    header : nibabel.Nifti1Header
    forms : list of ndarray of shape (4, 4)
        The sform and the qform, in this order, of those that are coded and invertible.
    affine : ndarray of shape (4, 4)
        The preferred form, scaled to the true voxel size.
    """

    header: Any
    forms: list[NDArray]
    affine: NDArray

    @classmethod
    def from_header(cls, header: Any) -> Self:
        """Resolve the conflicts between the sform, the qform and pixdim of ``header``."""
        header = header.copy()
        # The standard allows only 1 or -1 for qfac, and reads 0 as 1.
        header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
        header["pixdim"][1:4] = np.abs(header["pixdim"][1:4])
        sform = header.get_sform(coded=True)[0]
        qform = _read_qform(header, has_sform=sform is not None)
        coded_forms = [_complete_form(form, header) for form in (sform, qform) if form is not None]
        forms = [form for form in coded_forms if _is_invertible(form)]
        if not forms:
            check_affine(coded_forms[0])
        return cls(header, forms, _resolve_affine(forms, header["pixdim"][1:4].astype(float)))

    @property
    def is_consistent(self) -> bool:
        """Whether every form equals ``affine``."""
        return all(_is_same_grid(form, self.affine) for form in self.forms)

    def overrides_affines(self, other: NiftiGeometry) -> bool:
        """Return whether a header has conflicts, and either's preferred form is in the other."""
        if self.is_consistent and other.is_consistent:
            return False
        return any(
            _is_same_grid(first.forms[0], form)
            for first, second in ((self, other), (other, self))
            for form in second.forms
        )

    def copy_to_header(self, header: Any, affine: NDArray) -> bool:
        """Copy the geometry to ``header``, for an image whose grid is ``affine``.

        Return False, and leave ``header`` unchanged, unless that grid is this one or a crop of it.
        """
        index_transform = np.linalg.solve(self.affine, affine)
        if not np.allclose(index_transform[:3, :3], np.eye(3), atol=1e-5):
            return False
        for name in _GEOMETRY_FIELDS:
            header[name] = self.header[name]
        header["pixdim"][:4] = self.header["pixdim"][:4]
        if np.abs(index_transform[:3, 3]).max() > _GRID_TOLERANCE:
            if header["sform_code"]:
                header.set_sform(header.get_sform() @ index_transform, int(header["sform_code"]))
            has_qform = header["qform_code"] and _is_invertible(header.get_qform())
            qform = header.get_qform() @ index_transform if has_qform else affine
            header.set_qform(qform, int(header["qform_code"]) or "scanner")
        return True


def _read_qform(header: Any, has_sform: bool) -> NDArray | None:
    """Return the qform if it is coded. An invalid quaternion is an error only without an sform."""
    try:
        return header.get_qform(coded=True)[0]
    except ValueError:
        if not has_sform:
            raise
        return None


def _complete_form(form: NDArray, header: Any) -> NDArray:
    """Give the form of a single section its normal, if the third column is zero."""
    section_count = (*header.get_data_shape(), 1, 1)[2]
    if section_count == 1 and not form[:3, 2].any():
        form[:3, 2] = np.cross(form[:3, 0], form[:3, 1])
    return form


def _is_invertible(form: NDArray) -> bool:
    return bool(np.isfinite(form).all() and np.linalg.matrix_rank(form[:3, :3]) == 3)


def _is_same_grid(first: NDArray, second: NDArray) -> bool:
    return np.allclose(np.linalg.solve(first, second), np.eye(4), atol=_GRID_TOLERANCE)


def _resolve_affine(forms: list[NDArray], pixdim: NDArray) -> NDArray:
    """Return the first of ``forms``, scaled to ``pixdim`` unless that is unset or a placeholder."""
    preferred, *others = forms
    form_sizes = np.linalg.norm(preferred[:3, :3], axis=0)
    voxel_sizes = np.where(np.isfinite(pixdim) & (pixdim > 0), pixdim, form_sizes)
    if np.allclose(voxel_sizes, form_sizes, rtol=_SIZE_TOLERANCE, atol=0):
        return preferred
    has_informative_qform = bool(others) and not np.allclose(np.abs(others[0]), np.eye(4))
    if (pixdim == 1).all() and not has_informative_qform:
        return preferred
    if others and np.allclose(form_sizes, 1):
        return others[0]  # The sform is a placeholder, and the qform is scaled by pixdim.
    return preferred * [*(voxel_sizes / form_sizes), 1]

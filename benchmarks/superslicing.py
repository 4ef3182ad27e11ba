"""Recovery of averaged frames by SuperSlicing, and its solver against SciPy's."""

import tracemalloc
from unittest import mock

import numpy as np
import tifffile
from common import ISBI_SPACING, build_parser, load_isbi, print_table, time_call
from scipy import ndimage, sparse
from scipy.interpolate import make_interp_spline
from scipy.sparse.linalg import cg

from skexpert import SuperSlicingTransformer
from skexpert._core.runtime.threads import get_thread_count
from skexpert.sections import _superslicing, optical_flow, warp
from skexpert.sections._recovery import RecoveryConfig, SubframeRecovery

STACKS = {
    "fibsem": "fibsem/volume.tif",
    "bikes": "video/bikes.tif",
    "carphone": "video/carphone.tif",
}
#: The constants were chosen on crops of this many leading frames.
N_TUNING_FRAMES = 30


def average_frames(frames, n):
    """Return the frames that form complete groups of ``n``, and each group's mean."""
    frames = frames[: len(frames) // n * n].astype(np.float32)
    return frames, frames.reshape(-1, n, *frames.shape[1:]).mean(axis=1)


def compute_subframe_times(sections, n):
    """Return each sub-frame's position along the stack, in sections."""
    return (np.arange(len(sections) * n) + 0.5) / n - 0.5


def interpolate_linear(sections, n):
    spline = make_interp_spline(np.arange(len(sections)), sections, k=1)
    return spline(compute_subframe_times(sections, n))


def interpolate_cubic(sections, n):
    weights = ndimage.zoom(np.eye(len(sections)), (n, 1), order=3, mode="nearest", grid_mode=True)
    return np.tensordot(weights, sections, 1)


def interpolate_along_flow(sections, n):
    """Blend the two nearest sections, each warped by a fraction of the flow between them."""
    frames = np.repeat(sections, n, axis=0)
    subframe_times = compute_subframe_times(sections, n)
    for k in range(len(sections) - 1):
        first, second = sections[k : k + 2]
        forward_flow = optical_flow(first, second)
        backward_flow = optical_flow(second, first)
        for i in np.flatnonzero((subframe_times >= k) & (subframe_times < k + 1)):
            t = subframe_times[i] - k
            from_first = warp(first, t * backward_flow)
            from_second = warp(second, (1 - t) * forward_flow)
            frames[i] = (1 - t) * from_first + t * from_second
    return frames


def solve_without_flow(sections, n):
    """Minimize the energy without flow exactly, for lambda = 0.01 and gamma = 0."""
    means = np.kron(np.eye(len(sections)), np.full(n, 1 / n))
    differences = np.diff(np.eye(len(sections) * n), axis=0)
    solution = np.linalg.solve(means.T @ means + 0.01 * differences.T @ differences, means.T)
    return np.tensordot(solution, sections, 1)


def run_superslicing(sections, n):
    return SuperSlicingTransformer(n).fit_transform([sections])[0].data


def compute_psnr(result, truth, frames):
    """Return the PSNR in dB of the ``frames`` slice, for a peak value of 255."""
    return 10 * np.log10(255**2 / np.mean(np.square(result[frames] - truth[frames], dtype=float)))


def benchmark_recovery(data):
    """Print each method's PSNR on frames that were averaged in groups of 3 and 5."""
    peers = {
        "Linear": interpolate_linear,
        "Cubic": interpolate_cubic,
        "Flow-warped": interpolate_along_flow,
        "Zero flow": solve_without_flow,
    }
    rows = []
    for name, path in STACKS.items():
        for n in (3, 5):
            truth, sections = average_frames(tifffile.imread(data / path), n)
            inner = slice(n, -n)
            held_out = slice(N_TUNING_FRAMES, -n)
            scores = {}
            for peer, method in peers.items():
                result = method(sections, n)
                scores[peer] = np.array([compute_psnr(result, truth, s) for s in (inner, held_out)])
            result, seconds = time_call(run_superslicing, sections, n)
            our_scores = np.array([compute_psnr(result, truth, s) for s in (inner, held_out)])
            columns = [f"{score[0]:.2f}" for score in (*scores.values(), our_scores)]
            gains = [f"{gain:+.2f}" for gain in our_scores - scores["Cubic"]]
            rows.append([name, n, *columns, *gains, f"{seconds:.1f}"])
    gains = ["Gain over cubic", f"Gain from frame {N_TUNING_FRAMES} on"]
    print_table(["Stack", "L", *peers, "SuperSlicing", *gains, "Seconds"], rows)


def build_sampling_matrix(half_flow, first_frame, size):
    """Return the matrix that samples frames bilinearly at each pixel plus ``half_flow``."""
    n, _, height, width = half_flow.shape
    t, y, x = np.indices((n, height, width))
    (top, fy), (left, fx) = np.divmod(y + half_flow[:, 0], 1), np.divmod(x + half_flow[:, 1], 1)
    weights, columns = [], []
    for row, row_weight in ((top, 1 - fy), (top + 1, fy)):
        for col, col_weight in ((left, 1 - fx), (left + 1, fx)):
            pixel = row.clip(0, height - 1) * width + col.clip(0, width - 1)
            columns.append(((t + first_frame) * height * width + pixel).astype(np.int32).ravel())
            weights.append((row_weight * col_weight).ravel())
    rows = np.tile(np.arange(t.size, dtype=np.int32), 4)
    return sparse.csr_array(
        (np.concatenate(weights), (rows, np.concatenate(columns))), (t.size, size)
    )


def build_normal_equations(energy, sections):
    """Return an energy's matrix, its right-hand side and its data term's factor."""
    n = energy.n_subframes
    frames, height, width = energy.spatial_weights.shape
    size = energy.spatial_weights.size
    eye = sparse.eye_array
    kron = sparse.kron

    def build_difference_matrix(length):
        return eye(length - 1, length, k=1) - eye(length - 1, length)

    means = kron(kron(eye(len(sections)), np.full((1, n), 1 / n)), eye(height * width), "csr")
    terms = [
        (
            build_sampling_matrix(energy.half_flow, 1, size)
            - build_sampling_matrix(-energy.half_flow, 0, size),
            energy.temporal_weights,
        ),
        (
            kron(kron(eye(frames), build_difference_matrix(height)), eye(width), "csr"),
            energy.spatial_weights[:, :-1],
        ),
        (
            kron(eye(frames * height), build_difference_matrix(width), "csr"),
            energy.spatial_weights[:, :, :-1],
        ),
    ]
    matrix = means.T @ means
    for rows, weights in terms:
        matrix = matrix + rows.T @ sparse.diags_array(weights.ravel().astype(float)) @ rows
    matrix = matrix.tocsr()
    matrix.eliminate_zeros()
    return matrix, means.T @ sections.ravel().astype(float), means


def benchmark_solver(data):
    """Time each solver on the last refinement's energy. SciPy's setup is not timed."""
    rows = []
    for name, n in (("fibsem", 3), ("bikes", 5)):
        _, sections = average_frames(tifffile.imread(data / STACKS[name])[:30, :160, :160], n)
        sections = (sections - sections.mean()) / sections.std()
        model = SuperSlicingTransformer(n)
        config = RecoveryConfig(n, model.flow, 4, model.smoothness, model.spatial_weight)
        state = SubframeRecovery(sections[..., np.newaxis], config, get_thread_count(None))
        start = state.subframes[0].copy()
        for _ in range(config.n_refinements):
            state.solve(10)
            state.refine_flow()
        state.solve(0)
        energy = state.energy
        matrix, rhs, means = build_normal_equations(energy, sections)

        def run_solver(x, energy=energy, sections=sections):
            energy.update_sampling_plan()
            energy.update_preconditioner()
            return energy.minimize(sections, x, 1e-10, 1000)

        runs = [(x := start.copy(), *time_call(run_solver, x)) for _ in range(3)]
        x, iterations, seconds = min(runs, key=lambda run: run[2])
        residual = np.linalg.norm(rhs - matrix @ x.ravel())
        relative = f"{residual / np.linalg.norm(rhs):.1e}"
        rows.append([name, n, "SuperSlicing", relative, iterations, f"{seconds:.3f}", ""])

        inverse = sparse.diags_array(1 / (matrix.diagonal() - 1 / n**2))
        correction = sparse.diags_array(1 / (1 + (means @ inverse @ means.T).diagonal()))
        preconditioners = {
            "SciPy": None,
            "SciPy, Jacobi": sparse.diags_array(1 / matrix.diagonal()),
            "SciPy, our preconditioner": (
                inverse - inverse @ means.T @ correction @ means @ inverse
            ).tocsr(),
        }
        for peer, preconditioner in preconditioners.items():
            steps = []
            (x, _), peer_seconds = time_call(
                cg, matrix, rhs, start.ravel().astype(float), rtol=0, atol=residual,
                M=preconditioner, maxiter=1000, callback=lambda _, steps=steps: steps.append(1),
            )  # fmt: skip
            relative = f"{np.linalg.norm(rhs - matrix @ x) / np.linalg.norm(rhs):.1e}"
            ratio = f"{peer_seconds / seconds:.1f}"
            rows.append([name, n, peer, relative, len(steps), f"{peer_seconds:.3f}", ratio])
    print_table(["Stack", "L", "Solver", "Residual", "Steps", "Seconds", "Times ours"], rows)


def benchmark_blocks(data):
    """Compare the blocks' result with that of one block for the whole stack."""
    stacks = {name: tifffile.imread(data / STACKS[name]) for name in ("fibsem", "carphone")}
    cases = [(name, average_frames(frames, 3)[1], {}) for name, frames in stacks.items()]
    cases.append(("fibsem, also split 2 x 2 in the plane", cases[0][1], {"_MAX_BLOCK_SIZE": 160}))
    rows = []
    for name, sections, overrides in cases:
        with mock.patch.multiple(_superslicing, _BLOCK_DEPTH_RANGE=(len(sections),) * 2):
            single_block = run_superslicing(sections, 3)
        with mock.patch.multiple(_superslicing, _BLOCK_DEPTH_RANGE=(6, 6), **overrides):
            error = abs(run_superslicing(sections, 3) - single_block) / sections.std()
        columns = np.sqrt(np.mean(error**2)), np.percentile(error, 99.9), error.max()
        rows.append([name, *(f"{100 * value:.1f}%" for value in columns)])
    print_table(["Stack", "Root mean square", "99.9th percentile", "Largest"], rows)


def benchmark_speed(data):
    """Print the run time and peak memory on the ISBI stack."""
    volume, _ = load_isbi(data)
    model = SuperSlicingTransformer(spacing=ISBI_SPACING)
    _, seconds = time_call(model.fit_transform, [volume])
    tracemalloc.start()
    model.fit_transform([volume])
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    print(f"ISBI, {volume.shape}, L = 3: {seconds:.1f} s, {peak:.0f} MB with the result\n")


if __name__ == "__main__":
    parts = {
        "recovery": benchmark_recovery,
        "solver": benchmark_solver,
        "blocks": benchmark_blocks,
        "speed": benchmark_speed,
    }
    parser = build_parser(__doc__)
    parser.add_argument("--only", choices=parts, help="run one part")
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else parts:
        parts[name](arguments.data)

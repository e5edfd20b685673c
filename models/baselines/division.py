"""RDE's confident consensus division of the training pairs."""

import warnings

import numpy as np

_MIXTURE_OPTIONS = {
    "quick": {"max_iter": 10, "tol": 1e-2, "reg_covar": 5e-4},
    "close": {"max_iter": 100, "tol": 1e-4, "reg_covar": 1e-6},
}


def classify_clean_pairs(losses: np.ndarray, fit: str) -> np.ndarray:
    """Return whether each of `losses` belongs to the lower-mean component of a two-Gaussian mixture.

    `fit` is the value of `model.mixture_fit`.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    if np.ptp(losses) == 0:
        return np.ones(len(losses), bool)
    scaled_losses = ((losses - losses.min()) / np.ptp(losses)).astype(np.float64)[:, None]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the low `max_iter` is intentional
        mixture = GaussianMixture(2, random_state=0, **_MIXTURE_OPTIONS[fit]).fit(scaled_losses)
    posterior = mixture.predict_proba(scaled_losses)[:, mixture.means_.argmin()]
    if posterior.min() > 0.5:
        return posterior > np.sort(posterior)[len(posterior) // 100]
    return posterior > 0.5


def combine_labels(
    global_labels: np.ndarray, selected_labels: np.ndarray, random_labels: np.ndarray
) -> np.ndarray:
    """Return the label that both branches agree on, and `random_labels` where they disagree."""
    return np.where(global_labels == selected_labels, global_labels, random_labels)

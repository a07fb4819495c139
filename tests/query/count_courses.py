"""Simulated time courses at the level of count tables, independent of the model under test."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit


@dataclass(frozen=True)
class Organism:
    """Types or genes whose abundance rises, falls or peaks as the age goes from 0 to 1."""

    levels: np.ndarray
    onsets: np.ndarray
    offsets: np.ndarray
    widths: np.ndarray
    lineage_codes: np.ndarray

    @classmethod
    def from_seed(cls, seed, feature_count=25, lineage_count=5, constant_fraction=0.0):
        rng = np.random.default_rng([seed, 17])
        onsets = rng.uniform(-0.5, 0.9, feature_count)
        offsets = np.maximum(onsets, 0) + rng.uniform(0.2, 1.3, feature_count)
        is_constant = rng.random(feature_count) < constant_fraction
        return cls(
            rng.lognormal(0, 0.8, feature_count),
            np.where(is_constant, -9, onsets),
            np.where(is_constant, 9, offsets),
            rng.uniform(0.05, 0.15, feature_count),
            np.arange(feature_count) % lineage_count,
        )

    @property
    def names(self):
        return pd.Index([f"F{index}" for index in range(len(self.levels))], dtype=object)

    @property
    def lineages(self):
        codes = self.lineage_codes
        return {f"L{code}": list(self.names[codes == code]) for code in np.unique(codes)}

    def compute_means(self, ages):
        rises = expit((ages - self.onsets) / self.widths)
        return (rises * expit((self.offsets - ages) / self.widths) + 0.02) * self.levels

    def sample_counts(self, ages, rng, *, depth=400, noise=0.2, jitter=0.015, lags=0.0, folds=1.0):
        """Return samples × features; `noise` is log-normal, by feature and by lineage."""
        ages = np.asarray(ages, float)
        ages = (ages + rng.normal(0, jitter, len(ages)))[:, None] - lags
        means = self.compute_means(ages)
        means = means * folds * rng.lognormal(0, noise, means.shape)
        lineage_noise = rng.lognormal(0, noise / 2, (len(ages), self.lineage_codes.max() + 1))
        means *= lineage_noise[:, self.lineage_codes]
        means *= depth * rng.lognormal(0, 0.4, (len(ages), 1)) / means.sum(axis=1, keepdims=True)
        index = pd.Index([f"S{row}" for row in range(len(ages))], dtype=object)
        return pd.DataFrame(rng.poisson(means), index, self.names)


def simulate_pair(
    seed,
    *,
    feature_count=25,
    embryo_count=60,
    stage_count=None,
    overlap=(0.25, 1.2),
    bend=0.1,
    unshared_fraction=0.2,
    abundance_bias=0.3,
    outlier_fraction=0.0,
    lag=0.0,
    **sampling,
):
    """Return `align_times` arguments, the true warp, and the organism.

    The reference spans the ages 0 to 1 as days 6 to 8. The query spans the ages `overlap` as hours
    0 to 100, along a sinusoidal warp. Its lineage L0 is late by `lag`.
    """
    organism, rng = Organism.from_seed(seed, feature_count), np.random.default_rng([seed, 18])
    phase, frequency = rng.uniform(0, 2 * np.pi), rng.uniform(0.6, 1.2)

    def compute_ages(hours):
        fractions = np.asarray(hours, float) / 100
        wave = np.sin(2 * np.pi * frequency * fractions + phase) - np.sin(phase) * (1 - fractions)
        wave -= np.sin(2 * np.pi * frequency + phase) * fractions
        return overlap[0] + (overlap[1] - overlap[0]) * (fractions + bend * wave / frequency / 1.2)

    def draw_fractions():
        if stage_count is None:
            return np.sort(np.r_[0, 1, rng.beta(1.2, 1, embryo_count - 2)])
        return np.repeat(np.linspace(0, 1, stage_count) ** 1.3, embryo_count // stage_count)

    ages, hours = draw_fractions(), 100 * draw_fractions()
    reference = organism.sample_counts(ages, rng, **sampling)
    query_ages = compute_ages(hours)
    is_outlier = rng.random(len(hours)) < outlier_fraction
    query_ages[is_outlier] = rng.random(is_outlier.sum())
    lags, folds = (
        lag * (organism.lineage_codes == 0),
        rng.lognormal(0, abundance_bias, feature_count),
    )
    query = organism.sample_counts(query_ages, rng, lags=lags, folds=folds, **sampling)
    unshared = rng.choice(organism.names, round(unshared_fraction * feature_count), replace=False)
    arguments = {
        "query": query.rename(columns={name: f"{name} of the query" for name in unshared}),
        "reference": reference,
        "query_time": pd.Series(hours, query.index),
        "reference_time": pd.Series(6 + 2 * ages, reference.index),
    }
    return arguments, lambda hours: 6 + 2 * compute_ages(hours), organism

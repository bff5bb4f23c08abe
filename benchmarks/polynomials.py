"""Derives the polynomials of kernels/pointwise/functions.py: `python -m benchmarks.polynomials`.

Each minimizes the largest weighted error, by Lawson's iteration. Its coefficients are rounded to float32 one at a time,
lowest first, and the others are fitted again to make up for that.
"""

import math

import numpy as np

POINTS = 4000
erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)


def fit(variable, target, weight, terms):
    """Coefficients c, lowest first, with a small `weight * (sum of c[i] * variable**i - target)`, and that error."""
    powers, rest, coefficients = np.vander(variable, terms, increasing=True) * weight[:, None], target * weight, []
    for term in range(terms):
        emphasis = np.ones(len(variable))
        for _ in range(300):
            root = np.sqrt(emphasis)
            solution = np.linalg.lstsq(powers[:, term:] * root[:, None], rest * root, rcond=None)[0]
            emphasis *= np.abs(powers[:, term:] @ solution - rest) + 1e-30
            emphasis /= emphasis.sum()
        coefficients.append(np.float32(solution[0]))
        rest = rest - powers[:, term] * float(coefficients[-1])
    return coefficients, np.abs(rest).max()


def nodes(low, high):
    return (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(POINTS) + 0.5) / POINTS)


def polynomials():
    r = nodes(-0.3467, 0.3467)
    yield "_EXP", fit(r, (np.expm1(r) - r) / r**2, r**2 / np.exp(r), 5)
    r = nodes(-0.5, 0.5)
    yield "_EXPM1", fit(r, (np.expm1(r) - r) / r**2, np.abs(r**2 / np.expm1(r)), 6)
    yield "_EXP2", fit(r, np.expm1(r * np.log(2)) / r, np.abs(r) / 2**r, 6)
    yield "_ROUGH_EXP2", fit(r, np.expm1(r * np.log(2)) / r, np.abs(r) / 2**r, 5)
    f = nodes(math.sqrt(0.5) - 1.0001, math.sqrt(2) - 0.9999)
    yield "_LOG", fit(f, (np.log1p(f) - f) / f**2, np.abs(f**2 / np.log1p(f)), 9)
    x = nodes(1e-3, 0.625)
    yield "_TANH", fit(x**2, (np.tanh(x) - x) / x**3, x**3 / np.tanh(x), 5)
    x = nodes(1e-3, 1)
    yield "_ERF", fit(x**2, (erf(x) - x) / x, x / erf(x), 7)
    x = nodes(1, 4)
    yield "_ERFC", fit(x, np.log2(erfc(x)) / x, x * erfc(x) * np.log(2) / erf(x), 6)
    x = nodes(1e-3, 0.8)
    yield "_SIN", fit(x**2, (np.sin(x) - x) / x**3, x**3 / np.sin(x), 3)
    yield "_COS", fit(x**2, (np.cos(x) - 1) / x**2, x**2 / np.cos(x), 4)


if __name__ == "__main__":
    for name, (coefficients, error) in polynomials():
        print(f"{name} = {', '.join(map(str, coefficients))}  # within {error * 2**24:.2f} * 2^-24")

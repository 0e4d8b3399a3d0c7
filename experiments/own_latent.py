"""Two joint densities: logistic growth with random effects, and counts on a hidden state.

Each is fitted to data simulated from known values, and its Laplace approximation is checked.
Further data sets give the mean estimate, and how often the 95% profile interval holds the truth.
Run with: python3 -m uv run experiments/own_latent.py
"""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.signal import lfilter
from scipy.special import expit

import marglik as ml
from marglik import Parameter, logpdf

REPLICATES = 200
AGES = np.array([118.0, 484, 664, 1004, 1231, 1372, 1582])
GROWTH = {"top": 190, "middle": 720, "width": 340, "sd_top": 30, "sd_middle": 80, "sigma": 7}
STATE = {"level": 1.0, "phi": 0.9, "sd": 0.3}


def curve(top, middle, width, sd_top, sd_middle, u, age, tree):
    return (top + sd_top * u[0, tree]) * expit((age - middle - sd_middle * u[1, tree]) / width)


def growth(top, middle, width, sd_top, sd_middle, sigma, u, y, age, tree):
    mean = curve(top, middle, width, sd_top, sd_middle, u, age, tree)
    return logpdf.normal(u).sum() + logpdf.normal(y, mean, sigma).sum()


def grow(rng, top, middle, width, sd_top, sd_middle, sigma, age, tree):
    u = rng.standard_normal((2, tree.max() + 1))
    return {"y": rng.normal(curve(top, middle, width, sd_top, sd_middle, u, age, tree), sigma)}


def growth_data(trees):
    data = {"age": np.tile(AGES, trees), "tree": np.repeat(np.arange(trees), len(AGES))}
    return data | grow(np.random.default_rng(1), **GROWTH, **data)


def growth_model(data, random=("u",)):
    parameters = {"top": Parameter(start=150), "middle": Parameter(start=600)}
    parameters |= {"width": Parameter(0, start=300)}
    parameters |= dict.fromkeys(("sd_top", "sd_middle", "sigma"), Parameter(0, start=10))
    parameters |= {"u": Parameter(shape=(2, data["tree"].max() + 1))}
    return ml.LatentModel(growth, parameters, data, random=random, simulate=grow)


def counts(level, phi, sd, x, y):
    first = logpdf.normal(x[0], 0, sd / np.sqrt(1 - phi**2))
    return first + logpdf.normal(x[1:], phi * x[:-1], sd).sum() + logpdf.poisson(y, level + x).sum()


def count(rng, level, phi, sd, y):
    shocks = rng.normal(0, sd, len(y))
    shocks[0] /= np.sqrt(1 - phi**2)
    return {"y": rng.poisson(np.exp(level + lfilter([1], [1, -phi], shocks)))}


def state_data(steps):
    return count(np.random.default_rng(1), **STATE, y=np.zeros(steps))


def state_model(data):
    parameters = {
        "level": None,
        "phi": (-1, 1),
        "sd": (0, None),
        "x": Parameter(shape=len(data["y"])),
    }
    return ml.LatentModel(counts, parameters, data, random="x", simulate=count)


def replicated(fit, simulate, truth):
    rng, values = np.random.default_rng(2), pd.Series(truth)
    refits = [fit.refit(simulate(rng, **truth)) for _ in range(REPLICATES)]
    limits = [each.confint() for each in refits]
    mean = sum(each.parameters["estimate"] for each in refits) / REPLICATES
    covered = sum((each["lower"] < values) & (values < each["upper"]) for each in limits)
    return pd.DataFrame({f"mean of {REPLICATES}": mean, "coverage": covered / REPLICATES})


def main():
    from figures import save

    trees, series = growth_data(20), state_data(300)
    fits = ml.fit(growth_model(trees)), ml.fit(state_model(series))
    simulators = partial(grow, age=trees["age"], tree=trees["tree"]), partial(count, **series)
    for fit, simulate, truth in zip(fits, simulators, (GROWTH, STATE), strict=True):
        table = fit.parameters.join(fit.confint()).assign(truth=truth)
        table["Laplace bias"] = fit.check_laplace(seed=1).table["bias"]
        table = table.join(replicated(fit, simulate, truth))
        print(f"{fit.model}\n{table.round(3).to_string()}\n")
    reml = ml.fit(growth_model(trees, ("u", "top", "middle", "width")))
    print(f"Growth by REML\n{reml.parameters.round(3)}")
    figure = Figure((10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    ages, values = (
        np.linspace(0, 1650, 80),
        {k: v for k, v in fits[0].values.items() if k != "sigma"},
    )
    for tree in range(6):
        (line,) = left.plot(ages, curve(**values, age=ages, tree=tree))
        left.plot(AGES, trees["y"][trees["tree"] == tree], "o", color=line.get_color(), ms=4)
    left.set(xlabel="age", ylabel="girth", title="Six of 20 trees")
    means = np.exp(fits[1].values["level"] + fits[1].table("x")[["estimate", "lower", "upper"]])
    right.plot(series["y"], ".", color="0.5", ms=3)
    right.plot(means["estimate"])
    right.fill_between(means.index, means["lower"], means["upper"], alpha=0.3)
    right.set(xlabel="step", ylabel="count", title="The smoothed mean, with 95% limits")
    save(figure, "own_latent")


if __name__ == "__main__":
    main()

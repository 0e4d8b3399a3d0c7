"""Requests past each limit. Run as a script, under a cap on memory, it reports how each ended."""

import json
import resource
import sys
import time

import numpy as np

import marglik as ml

RNG = np.random.default_rng(1)
SMALL = {f"x{j}": RNG.normal(size=50) for j in range(40)} | {"y": RNG.normal(size=50)}
SMALL |= {"g": np.arange(50) % 5}
ROWS = np.arange(300_000)
LARGE = {"y": RNG.normal(size=len(ROWS)), "id": ROWS // 2, "g": ROWS % 4000, "h": ROWS % 4001}


def small(terms):
    return ml.Model(f"y ~ {terms}", SMALL)


def large(terms):
    return ml.Model(f"y ~ {terms}", LARGE)


# Each request, with words that its refusal must hold.
REQUESTS = {
    "long formula": (lambda: small("x1 + " * 1_000_000 + "x2"), "50,000 characters"),
    "long sum": (lambda: small("x1 + " * 9_000 + "w"), "5,000 terms"),
    "deep brackets": (lambda: small("(" * 20_000 + "x1" + ")" * 20_000), "nested"),
    "deep calls": (lambda: small("log(" * 9_000 + "x1" + ")" * 9_000), "nested"),
    "deep signs": (lambda: small("I(" + "-" * 40_000 + "x1)"), "nested"),
    "deep arithmetic": (lambda: small("I(" + "x1+" * 15_000 + "x1)"), "nested"),
    "many bars": (
        lambda: small(" + ".join(f"(1 | I(g + {k}))" for k in range(2_000))),
        "the limit is 40",
    ),
    "many dots": (lambda: small(".+" * 24_000 + "x1"), "5,000 terms"),
    "all interactions": (lambda: small("*".join(list(SMALL)[:40])), "5,000 terms"),
    "high power": (lambda: small(".^99999999999"), "5,000 terms"),
    "power of one term": (lambda: small("x1^99999999999"), "5,000 terms"),
    "sum of powers": (lambda: small("(x1 + x2)^19 + " * 1_000 + "x3"), "5,000 terms"),
    "powers of powers": (lambda: small("(((x1 + x2 + x3)^9)^9)^9"), "5,000 terms"),
    "large basis": (lambda: small("bs(x1, 1e9)"), "from 1 to 200"),
    "tower of numbers": (lambda: small("I(x1 * 9^9^9^9)"), "finite"),
    "many columns": (lambda: large("factor(id)"), "5,000 columns"),
    "many products": (lambda: large("factor(g):factor(h)"), "5,000 columns"),
    "many cells": (lambda: large("factor(g)"), "1,000,000,000 cells"),
    "many effects": (lambda: large("(factor(g %% 3000) | id)"), "the limit is 40"),
    "many draws": (lambda: ml.sample(small("x1"), draws=10**12), "500,000,000"),
    "many chains": (lambda: ml.sample(small("x1"), draws=1, chains=10**7), "1,024"),
    "many drawn effects": (lambda: ml.sample(large("(1 | id)")), "effects=10"),
    "many pointwise": (lambda: ml.sample(large("g"), log_likelihood=True), "500,000,000"),
    "many prior draws": (lambda: ml.prior_predictive(small("x1"), 10**10), "too many to store"),
    "long hypothesis": (lambda: ml.bayes_factor(small("x1"), "x1 = 0," * 10**6), "20,000"),
    "deep hypothesis": (
        lambda: ml.bayes_factor(small("x1"), "(" * 9000 + "x1" + ")" * 9000 + " = 0"),
        "Cannot read",
    ),
}

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    outcomes = {}
    for name, (request, _) in REQUESTS.items():
        start = time.process_time()
        try:
            outcome = ["accepted", repr(request())]
        except Exception as error:
            outcome = [type(error).__name__, str(error)]
        outcomes[name] = [*outcome, time.process_time() - start]
        sys.stderr.write(f"{name}: {outcome[0]}, {outcomes[name][2]:.2f} s\n")
    json.dump(outcomes, sys.stdout)

"""The main job, as a user with only the installed package would run it; see ``.ci/installed``."""

import json
import subprocess
import sys
from pathlib import Path

import arviz as az

import marglik as ml

assert Path(ml.__file__).is_relative_to(sys.prefix)
data = ml.datasets.load("pima_te")
data.to_csv("pima.csv", sep=";", decimal=",", index=False)
formula = "type ~ 0 + glu + bp + ped"
options = ["--family", "binomial", "--link", "probit", "--null", "ped=0", "--seed", "1", "--json"]
command = [Path(sys.executable).with_name("marglik"), "bf", "pima.csv", formula, *options]
assert abs(json.loads(subprocess.check_output(command))["bf01"] - 3.1074) < 0.01

model = ml.Model(formula, data, "binomial", "probit")
assert az.summary(ml.sample(model, seed=1))["r_hat"].max() < 1.01
ml.save(ml.bayes_factor(model, "ped = 0", seed=1), "bf.nc")
ml.load("bf.nc").plot().savefig("bf.png")
